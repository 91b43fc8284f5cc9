package membership

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/admission"
	"k8s.io/apiserver/pkg/authentication/user"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"
	volumehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/kubernetes/pkg/apis/core"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/plan"
	"kelp/internal/node/addon/storage"
)

var (
	addresses = addrs.Plan{
		DualStack: true,
		IPv4:      addrs.Family{Pods: prefix("10.244.0.0/16"), Services: prefix("10.96.0.0/16"), Nodes: prefix("10.97.0.0/22")},
		IPv6:      addrs.Family{Pods: prefix("fd44::/56"), Services: prefix("fd96::/112"), Nodes: prefix("fd97::/112")},
	}
	prefix = netip.MustParsePrefix

	// The server under test is first's.
	first  = newMember("kelp", 0, somewhere)
	worker = newMember("worker", 1, netip.AddrPort{})
	other  = newMember("other", 2, netip.AddrPort{})
	second = newMember("second", 3, somewhere)
)

func newMember(name string, index int, api netip.AddrPort) member.Member {
	m := member.Member{Name: name, Index: index, MeshKey: member.Key{byte(index + 1)}, Endpoint: somewhere, API: api}
	m.Identity = pki.Fingerprint(pki.MemberKey(m.MeshKey).Public())
	return m
}

func firstPlan() *plan.Node {
	return &plan.Node{Cluster: "kelp", Name: first.Name, Addresses: addresses, Member: new(first)}
}

func metaOf(m member.Member) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: m.Name, Annotations: m.Annotations(), Labels: map[string]string{corev1.LabelHostname: m.Name}}
}

func nodeOf(m member.Member) *corev1.Node { return &corev1.Node{ObjectMeta: metaOf(m)} }

func check(t *testing.T, err error) {
	if t.Helper(); err != nil {
		t.Fatal(err)
	}
}

func kubeletOf(name string) user.Info {
	return &user.DefaultInfo{Name: nodefs.KubeletUser + name, Groups: []string{user.NodesGroup}}
}

var admin = &user.DefaultInfo{Name: nodefs.AdminUser, Groups: []string{user.SystemPrivilegedGroup}}

// guarded is the plugin as the API server makes it, in a cluster with some objects.
type guarded struct {
	*testing.T
	plugin    *guard
	api       *fake.Clientset
	dryRun    bool
	retired   []string
	retireErr error
}

func newGuarded(t *testing.T, n *plan.Node, objects ...runtime.Object) *guarded {
	g := &guarded{T: t, api: fake.NewSimpleClientset(objects...)}
	options := &genericoptions.AdmissionOptions{Plugins: admission.NewPlugins(), RecommendedPluginOrder: []string{"NodeRestriction"}}
	Guard(options, n, g.api, func(_ context.Context, m member.Member) error {
		g.retired = append(g.retired, m.Name)
		return g.retireErr
	})
	// It relies on what upstream's plugins have passed.
	if !slices.Equal(options.RecommendedPluginOrder, []string{"NodeRestriction", guardName}) {
		t.Fatalf("the plugins' order is %q", options.RecommendedPluginOrder)
	}
	factory := informers.NewSharedInformerFactory(g.api, 0)
	for _, object := range objects {
		if node, ok := object.(*corev1.Node); ok {
			check(t, factory.Core().V1().Nodes().Informer().GetStore().Add(node))
		}
	}
	plugin, err := options.Plugins.InitPlugin(guardName, nil, withInformers{factory})
	check(t, err)
	g.plugin = plugin.(*guard)
	return g
}

type withInformers struct {
	informers.SharedInformerFactory
}

func (f withInformers) Initialize(plugin admission.Interface) {
	plugin.(*guard).SetExternalKubeInformerFactory(f)
}

// ask is a creation if old is nil, and a deletion if object is.
func (g *guarded) ask(who user.Info, resource string, old, object runtime.Object) error {
	operation := admission.Update
	if old == nil {
		operation = admission.Create
	} else if object == nil {
		operation = admission.Delete
	}
	if !g.plugin.Handles(operation) {
		return nil
	}
	return g.plugin.Validate(g.Context(), admission.NewAttributesRecord(object, old, schema.GroupVersionKind{}, "", "name",
		corev1.SchemeGroupVersion.WithResource(resource), "", operation, nil, g.dryRun, who), nil)
}

// wantVerdict fails unless err is a refusal with this text, or nil for "".
func wantVerdict(t *testing.T, err error, refusal string) {
	t.Helper()
	if refusal == "" && err != nil {
		t.Errorf("refused: %v", err)
	} else if refusal != "" && (!apierrors.IsForbidden(err) || !strings.Contains(err.Error(), refusal)) {
		t.Errorf("got %v, want it forbidden with %q", err, refusal)
	}
}

func TestWhatAKubeletMayChangeInItsNode(t *testing.T) {
	type change func(*core.Node)
	annotate := func(name, value string) change { return func(n *core.Node) { n.Annotations[name] = value } }
	label := func(value string) change { return func(n *core.Node) { n.Labels[corev1.LabelHostname] = value } }
	finalize := func(names ...string) change { return func(n *core.Node) { n.Finalizers = names } }
	claim := func(kind core.NodeAddressType, ips ...any) change {
		return func(n *core.Node) {
			for _, ip := range ips {
				n.Status.Addresses = append(n.Status.Addresses, core.NodeAddress{Type: kind, Address: fmt.Sprint(ip)})
			}
		}
	}
	v4, v6 := addresses.IPv4, addresses.IPv6
	const notIts = "is not an address of this node"
	for _, c := range []struct {
		name          string
		node          member.Member
		byAdmin       bool
		before, after change
		refusal       string
	}{
		{name: "its endpoint", node: worker, after: annotate(member.EndpointAnnotation, "192.0.2.9:1")},
		{name: "any other annotation", node: worker, after: annotate("example.com/note", "x")},
		{name: "its index", node: worker, after: annotate(member.IndexAnnotation, "2"), refusal: "annotation kelp/index"},
		{name: "its identity", node: worker, after: annotate(member.IdentityAnnotation, other.Identity), refusal: "annotation kelp/identity"},
		{name: "its mesh key", node: worker, after: annotate(member.MeshKeyAnnotation, other.MeshKey.String()), refusal: "annotation kelp/mesh-key"},
		{name: "its role", node: worker, after: annotate(member.ControlPlaneAnnotation, somewhere.String()), refusal: "annotation kelp/control-plane"},
		{name: "dropping the annotations that bind it", node: worker, after: func(n *core.Node) { n.Annotations = nil }, refusal: "may not change the annotation"},
		{name: "a control-plane node's index", node: second, after: annotate(member.IndexAnnotation, "2"), refusal: "annotation kelp/index"},
		{name: "making a member of one that is none", node: worker, before: func(n *core.Node) { n.Annotations = nil }, after: func(n *core.Node) { n.Annotations = worker.Annotations() }, refusal: "may not change the annotation"},
		{name: "an admin changes an index", node: worker, byAdmin: true, after: annotate(member.IndexAnnotation, "9")},

		{name: "its hostname label, to its name", node: worker, before: label(""), after: label("worker")},
		{name: "its hostname label, to another's", node: worker, after: label("other"), refusal: "must be its name"},
		{name: "its hostname label, to nothing", node: worker, after: func(n *core.Node) { n.Labels = nil }, refusal: "must be its name"},
		{name: "keeping a hostname label of the admin's", node: worker, before: label("rack-1"), after: label("rack-1")},

		{name: "adding a finalizer", node: worker, after: finalize("a"), refusal: "may not add a finalizer"},
		{name: "swapping a finalizer", node: worker, before: finalize("a"), after: finalize("b"), refusal: "may not add a finalizer"},
		{name: "keeping one finalizer of two", node: worker, before: finalize("a", "b"), after: finalize("b")},

		{name: "its own addresses", node: worker, after: claim(core.NodeInternalIP, v4.Node(1), v6.Node(1))},
		{name: "a host name", node: worker, after: claim(core.NodeHostName, "worker")},
		{name: "another node's address", node: worker, after: claim(core.NodeInternalIP, v4.Node(2)), refusal: notIts},
		{name: "another node's address after its own", node: worker, after: claim(core.NodeInternalIP, v4.Node(1), v6.Node(0)), refusal: notIts},
		{name: "another node's address as an external one", node: worker, after: claim(core.NodeExternalIP, v4.Node(0)), refusal: notIts},
		{name: "the address of another node's pod", node: worker, after: claim(core.NodeInternalIP, "10.244.2.5"), refusal: notIts},
		{name: "the host's address", node: worker, after: claim(core.NodeInternalIP, v4.Host()), refusal: notIts},
		{name: "loopback", node: worker, after: claim(core.NodeInternalIP, "127.0.0.1"), refusal: notIts},
		{name: "a name in place of an address", node: worker, after: claim(core.NodeInternalIP, "localhost"), refusal: notIts},
		// It has the cluster's keys anyway.
		{name: "any address of a control-plane node", node: second, after: claim(core.NodeExternalIP, "192.0.2.7")},
	} {
		t.Run(c.name, func(t *testing.T) {
			old, who := &core.Node{ObjectMeta: metaOf(c.node)}, kubeletOf(c.node.Name)
			if c.before != nil {
				c.before(old)
			}
			if c.byAdmin {
				who = admin
			}
			node := old.DeepCopy()
			c.after(node)
			wantVerdict(t, newGuarded(t, firstPlan()).ask(who, "nodes", old, node), c.refusal)
		})
	}
}

func TestWhichAddressesAKubeletMayGiveAPod(t *testing.T) {
	pod := func(ips string) *core.Pod {
		p := new(core.Pod)
		for ip := range strings.FieldsSeq(ips) {
			p.Status.PodIPs = append(p.Status.PodIPs, core.PodIP{IP: ip})
		}
		return p
	}
	const notIts = "is not an address of the node"
	for _, c := range []struct {
		name          string
		who           user.Info
		before, after string
		refusal       string
	}{
		{"none", kubeletOf("worker"), "10.244.1.5", "", ""},
		{"those of its slices", kubeletOf("worker"), "", "10.244.1.5 fd44:0:0:1::5", ""},
		{"the node's own, for hostNetwork", kubeletOf("worker"), "", addresses.IPv4.Node(1).String(), ""},
		{"the last before its slice", kubeletOf("worker"), "", "10.244.0.255", notIts},
		{"the first after its slice", kubeletOf("worker"), "", "10.244.2.0", notIts},
		{"another's as the second", kubeletOf("worker"), "", "10.244.1.5 fd44:0:0:2::5", notIts},
		{"another's, written as IPv6", kubeletOf("worker"), "", "::ffff:10.244.2.5", notIts},
		{"another node's own", kubeletOf("worker"), "", addresses.IPv4.Node(0).String(), notIts},
		{"a Service's", kubeletOf("worker"), "", "10.96.0.1", notIts},
		{"one from before it joined anew", kubeletOf("worker"), "10.244.7.5", "10.244.7.5", ""},
		{"a neighbour of one from before", kubeletOf("worker"), "10.244.7.5", "10.244.7.6", notIts},
		{"any, from a control-plane node", kubeletOf("second"), "", "10.244.2.5", ""},
		{"any, from this node before it has registered", kubeletOf("kelp"), "", "10.244.0.5", ""},
		{"any, from an admin", admin, "", "10.244.2.5", ""},
		{"a new one, from a worker that has just been deleted", kubeletOf("gone"), "", "10.244.1.5", notIts},
		{"the same as before, from that worker", kubeletOf("gone"), "10.244.7.5", "10.244.7.5", ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			g := newGuarded(t, firstPlan(), nodeOf(worker), nodeOf(other), nodeOf(second))
			wantVerdict(t, g.ask(c.who, "pods", pod(c.before), pod(c.after)), c.refusal)
		})
	}
}

func TestWhichVolumesAWorkerMayMakeAndDelete(t *testing.T) {
	type change func(*core.PersistentVolume, *corev1.PersistentVolumeClaim)
	volume := func(f func(*core.PersistentVolume)) change {
		return func(v *core.PersistentVolume, _ *corev1.PersistentVolumeClaim) { f(v) }
	}
	claim := func(f func(*corev1.PersistentVolumeClaim)) change {
		return func(_ *core.PersistentVolume, c *corev1.PersistentVolumeClaim) { f(c) }
	}
	term := func(key string, operator core.NodeSelectorOperator, values ...string) core.NodeSelectorTerm {
		return core.NodeSelectorTerm{MatchExpressions: []core.NodeSelectorRequirement{{Key: key, Operator: operator, Values: values}}}
	}
	affinity := func(terms ...core.NodeSelectorTerm) change {
		return volume(func(v *core.PersistentVolume) { v.Spec.NodeAffinity.Required.NodeSelectorTerms = terms })
	}
	path := func(path string) change { return volume(func(v *core.PersistentVolume) { v.Spec.Local.Path = path }) }
	const host, in = corev1.LabelHostname, core.NodeSelectorOpIn
	const notOwn, notWaiting = "only folders of its own", "does not wait for a volume of this node"
	workerAddons := &user.DefaultInfo{Name: nodefs.NodeAddonsUser + "worker", Groups: []string{nodefs.WorkerAddonsGroup}}
	firstAddons := &user.DefaultInfo{Name: nodefs.NodeAddonsUser + "kelp", Groups: []string{nodefs.NodeAddonsGroup}}
	for _, c := range []struct {
		name           string
		change         change
		create, delete string
	}{
		{"its own folder", volume(func(*core.PersistentVolume) {}), "", ""},
		{"for a claim that names no node", claim(func(c *corev1.PersistentVolumeClaim) { delete(c.Annotations, volumehelpers.AnnSelectedNode) }), "", ""},
		{"for another node's claim", claim(func(c *corev1.PersistentVolumeClaim) { c.Annotations[volumehelpers.AnnSelectedNode] = "other" }), notWaiting, ""},
		{"for another provisioner's claim", claim(func(c *corev1.PersistentVolumeClaim) {
			c.Annotations[volumehelpers.AnnStorageProvisioner] = "example.com/disks"
		}), notWaiting, ""},
		{"for an earlier claim of that name", claim(func(c *corev1.PersistentVolumeClaim) { c.UID = "2" }), notWaiting, ""},
		{"for a claim that is gone", claim(func(c *corev1.PersistentVolumeClaim) { c.Name = "else" }), "not found", ""},
		{"for no claim", volume(func(v *core.PersistentVolume) { v.Spec.ClaimRef = nil }), notOwn, notOwn},
		{"one that names a Secret", volume(func(v *core.PersistentVolume) {
			v.Spec.PersistentVolumeSource = core.PersistentVolumeSource{CSI: &core.CSIPersistentVolumeSource{NodePublishSecretRef: &core.SecretReference{Name: "keys"}}}
		}), notOwn, notOwn},
		{"a path outside the volumes", path("/etc"), notOwn, notOwn},
		{"another volume's folder", path(nodefs.Volumes + "/pvc-2"), notOwn, notOwn},
		{"a path that climbs out", path(nodefs.Volumes + "/pvc-1/../.."), notOwn, notOwn},
		{"marked as another node's", volume(func(v *core.PersistentVolume) { v.Annotations[volumehelpers.AnnSelectedNode] = "other" }), notOwn, notOwn},
		{"with no affinity", volume(func(v *core.PersistentVolume) { v.Spec.NodeAffinity = nil }), notOwn, notOwn},
		{"with an empty affinity", volume(func(v *core.PersistentVolume) { v.Spec.NodeAffinity.Required = nil }), notOwn, notOwn},
		{"with no terms", affinity(), notOwn, notOwn},
		{"on another node", affinity(term(host, in, "other")), notOwn, notOwn},
		{"on two nodes", affinity(term(host, in, "worker", "other")), notOwn, notOwn},
		{"on another node by a second term", affinity(term(host, in, "worker"), term(host, in, "other")), notOwn, notOwn},
		{"on every other node", affinity(term(host, core.NodeSelectorOpNotIn, "worker")), notOwn, notOwn},
		{"by another label", affinity(term("role", in, "worker")), notOwn, notOwn},
	} {
		t.Run(c.name, func(t *testing.T) {
			v := &core.PersistentVolume{
				ObjectMeta: metav1.ObjectMeta{Name: "pvc-1", Annotations: map[string]string{volumehelpers.AnnSelectedNode: "worker"}},
				Spec: core.PersistentVolumeSpec{
					PersistentVolumeSource: core.PersistentVolumeSource{Local: &core.LocalVolumeSource{Path: nodefs.Volumes + "/pvc-1"}},
					ClaimRef:               &core.ObjectReference{Namespace: "shop", Name: "data"},
					NodeAffinity:           &core.VolumeNodeAffinity{Required: &core.NodeSelector{NodeSelectorTerms: []core.NodeSelectorTerm{term(host, in, "worker")}}},
				},
			}
			claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "data", UID: "1", Annotations: map[string]string{
				volumehelpers.AnnSelectedNode: "worker", volumehelpers.AnnStorageProvisioner: storage.Provisioner,
			}}}
			c.change(v, claim)
			g := newGuarded(t, firstPlan(), claim)
			wantVerdict(t, g.ask(workerAddons, "persistentvolumes", nil, v), c.create)
			wantVerdict(t, g.ask(workerAddons, "persistentvolumes", v, nil), c.delete)
			for _, trusted := range []user.Info{admin, firstAddons} {
				wantVerdict(t, g.ask(trusted, "persistentvolumes", nil, v), "")
			}
		})
	}
}

func TestWhoMayCreateANode(t *testing.T) {
	alone := firstPlan()
	alone.Member = nil
	for _, c := range []struct {
		name    string
		plan    *plan.Node
		who     user.Info
		refusal string
	}{
		{"a kubelet that has not joined", firstPlan(), kubeletOf("new"), "through kelp join"},
		{"this node's own kubelet", firstPlan(), kubeletOf("kelp"), ""},
		{"an admin, or the approver", firstPlan(), admin, ""},
		{"a kubelet, where none can join", alone, kubeletOf("new"), ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			node := &core.Node{ObjectMeta: metav1.ObjectMeta{Name: strings.TrimPrefix(c.who.GetName(), nodefs.KubeletUser)}}
			wantVerdict(t, newGuarded(t, c.plan).ask(c.who, "nodes", nil, node), c.refusal)
		})
	}
}

func TestAMembersKubeletRegistersOnce(t *testing.T) {
	approved := nodeOf(worker)
	approved.Labels = map[string]string{"zone": "the admin's"}
	approved.Spec.Taints = []corev1.Taint{{Key: "new", Value: "the admin's", Effect: corev1.TaintEffectNoSchedule}}
	g := newGuarded(t, firstPlan(), approved)
	register := func(disk string, want *corev1.Node) {
		t.Helper()
		wanted := &core.Node{ObjectMeta: metaOf(second)}
		wanted.Name, wanted.Labels = worker.Name, map[string]string{corev1.LabelHostname: "other", "zone": "its own", "disk": disk}
		wanted.Spec.Taints = []core.Taint{{Key: "new", Value: "its own", Effect: core.TaintEffectNoSchedule}, {Key: disk, Effect: core.TaintEffectNoExecute}}
		if err := g.ask(kubeletOf(worker.Name), "nodes", nil, wanted); !apierrors.IsAlreadyExists(err) {
			t.Errorf("got %v, want to hear that it exists", err)
		}
		if got, err := g.api.CoreV1().Nodes().Get(t.Context(), worker.Name, metav1.GetOptions{}); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("the Node is %v, %v; want %v", got, err, want)
		}
	}
	g.dryRun = true
	register("ssd", approved)

	g.dryRun = false
	registered := approved.DeepCopy()
	registered.Labels[corev1.LabelHostname], registered.Labels["disk"] = worker.Name, "ssd"
	registered.Spec.Taints = append(registered.Spec.Taints, corev1.Taint{Key: "ssd", Effect: corev1.TaintEffectNoExecute})
	register("ssd", registered)
	register("tape", registered)
}

func TestDeletingANode(t *testing.T) {
	alone := firstPlan()
	alone.Member = nil
	for _, c := range []struct {
		name      string
		plan      *plan.Node
		node      metav1.ObjectMeta
		dryRun    bool
		retireErr error
		retired   []string
		refusal   string
	}{
		{name: "a worker", plan: firstPlan(), node: metaOf(worker)},
		{name: "one that is no member", plan: firstPlan(), node: metav1.ObjectMeta{Name: "made-up"}},
		{name: "a control-plane node", plan: firstPlan(), node: metaOf(second), retired: []string{"second"}},
		{name: "one in a dry run", plan: firstPlan(), node: metaOf(second), dryRun: true},
		{name: "one that etcd cannot spare", plan: firstPlan(), node: metaOf(second), retireErr: errors.New("no quorum"), retired: []string{"second"}, refusal: "no quorum"},
		{name: "this node", plan: firstPlan(), node: metaOf(first), refusal: "that node's own API server"},
		{name: "this node in a dry run", plan: firstPlan(), node: metaOf(first), dryRun: true, refusal: "that node's own API server"},
		{name: "this node, where none can join", plan: alone, node: metaOf(first)},
	} {
		t.Run(c.name, func(t *testing.T) {
			g := newGuarded(t, c.plan)
			g.dryRun, g.retireErr = c.dryRun, c.retireErr
			wantVerdict(t, g.ask(admin, "nodes", &core.Node{ObjectMeta: c.node}, nil), c.refusal)
			if !slices.Equal(g.retired, c.retired) {
				t.Errorf("%q lost their votes, want %q", g.retired, c.retired)
			}
		})
	}
}
