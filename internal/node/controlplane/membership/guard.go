package membership

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apiserver/pkg/admission"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	corelisters "k8s.io/client-go/listers/core/v1"
	volumehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/kubernetes/pkg/apis/core"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/addon/storage"
)

// guardName is what the API server's flags call the admission plugin.
const guardName = "NodeMembership"

// Guard adds an admission plugin that holds each node to its own key, addresses
// and volumes. Before a control-plane node is deleted, it calls retire.
func Guard(o *genericoptions.AdmissionOptions, n *plan.Node, admin kubernetes.Interface, retire func(context.Context, member.Member) error) {
	o.Plugins.Register(guardName, func(io.Reader) (admission.Interface, error) {
		return &guard{Handler: admission.NewHandler(admission.Create, admission.Update, admission.Delete), plan: n, admin: admin, retire: retire}, nil
	})
	o.RecommendedPluginOrder = append(slices.Clip(o.RecommendedPluginOrder), guardName)
}

type guard struct {
	*admission.Handler
	plan   *plan.Node
	admin  kubernetes.Interface
	retire func(context.Context, member.Member) error
	nodes  corelisters.NodeLister
}

// SetExternalKubeInformerFactory is called by the API server.
func (g *guard) SetExternalKubeInformerFactory(f informers.SharedInformerFactory) {
	g.nodes = f.Core().V1().Nodes().Lister()
}

// ValidateInitialization is called by the API server.
func (g *guard) ValidateInitialization() error {
	if g.nodes == nil {
		return errors.New("no informers")
	}
	return nil
}

// Validate implements admission.ValidationInterface.
func (g *guard) Validate(ctx context.Context, a admission.Attributes, _ admission.ObjectInterfaces) error {
	user := a.GetUserInfo()
	kubelet, isKubelet := strings.CutPrefix(user.GetName(), nodefs.KubeletUser)
	old, _ := a.GetOldObject().(*core.Node)
	node, _ := a.GetObject().(*core.Node)
	pod, _ := a.GetObject().(*core.Pod)
	var err error
	switch {
	case old != nil && a.GetOperation() == admission.Delete:
		err = g.dismiss(ctx, old, a.IsDryRun())
	case node != nil && isKubelet && old != nil:
		err = checkNode(g.plan.Addresses, old, node)
	case node != nil && isKubelet && kubelet != g.plan.Name && g.plan.Member != nil:
		return g.register(ctx, a, node)
	case pod != nil && isKubelet:
		was, _ := a.GetOldObject().(*core.Pod)
		err = g.checkPod(kubelet, was, pod)
	case a.GetResource().GroupResource() == core.Resource("persistentvolumes") && slices.Contains(user.GetGroups(), nodefs.WorkerAddonsGroup):
		err = g.checkVolume(ctx, strings.TrimPrefix(user.GetName(), nodefs.NodeAddonsUser), a)
	}
	if err != nil {
		return admission.NewForbidden(a, err)
	}
	return nil
}

// dismiss keeps the deletion of a Node from taking the control plane with it.
func (g *guard) dismiss(ctx context.Context, node *core.Node, dryRun bool) error {
	m, isMember := member.FromNode(node.Name, node.Annotations)
	switch {
	case !isMember || !m.ControlPlane() || g.plan.Member == nil:
		return nil
	case m.Name == g.plan.Name:
		return errors.New("this request came to that node's own API server, and other nodes would lose it; send it to another control-plane node, or run kelp delete on its host")
	case dryRun:
		return nil
	}
	// Afterwards its vote could no longer get through.
	return g.retire(ctx, m)
}

// register takes the place of a member's kubelet creating its Node, which the
// approver has done. The kubelet would otherwise drop its labels and taints.
func (g *guard) register(ctx context.Context, a admission.Attributes, wanted *core.Node) error {
	node, err := g.admin.CoreV1().Nodes().Get(ctx, wanted.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return admission.NewForbidden(a, errors.New("a node enters this cluster through kelp join"))
	} else if err != nil {
		return err
	}
	if (node.Labels[corev1.LabelHostname] == "" || node.Annotations[member.VacantAnnotation] != "") && !a.IsDryRun() {
		delete(node.Annotations, member.VacantAnnotation)
		// NodeRestriction has passed the labels.
		node.Labels = labels.Merge(labels.Merge(wanted.Labels, node.Labels), labels.Set{corev1.LabelHostname: node.Name})
		for _, t := range wanted.Spec.Taints {
			taint := corev1.Taint{Key: t.Key, Value: t.Value, Effect: corev1.TaintEffect(t.Effect)}
			if !slices.ContainsFunc(node.Spec.Taints, func(had corev1.Taint) bool { return had.MatchTaint(&taint) }) {
				node.Spec.Taints = append(node.Spec.Taints, taint)
			}
		}
		if _, err := g.admin.CoreV1().Nodes().Update(ctx, node, metav1.UpdateOptions{}); err != nil {
			return err
		}
	}
	return apierrors.NewAlreadyExists(core.Resource("nodes"), wanted.Name)
}

// checkNode judges a kubelet's change to its Node.
func checkNode(addresses addrs.Plan, old, node *core.Node) error {
	for _, name := range member.Guarded {
		if node.Annotations[name] != old.Annotations[name] {
			return fmt.Errorf("a node may not change the annotation %s", name)
		}
	}
	m, isMember := member.FromNode(old.Name, old.Annotations)
	if !isMember || m.ControlPlane() {
		return nil
	}
	// Volumes, and so the pods that use them, go by this label.
	if label := node.Labels[corev1.LabelHostname]; label != node.Name && label != old.Labels[corev1.LabelHostname] {
		return fmt.Errorf("a worker's label %s must be its name", corev1.LabelHostname)
	}
	if slices.ContainsFunc(node.Finalizers, func(f string) bool { return !slices.Contains(old.Finalizers, f) }) {
		return errors.New("a node may not add a finalizer, which would keep it from being deleted")
	}
	for _, address := range node.Status.Addresses {
		if (address.Type == core.NodeInternalIP || address.Type == core.NodeExternalIP) && !owns(addresses, m.Index, address.Address) {
			return fmt.Errorf("%s is not an address of this node", address.Address)
		}
	}
	return nil
}

// checkPod keeps a worker from drawing a Service's or a policy's trust to an
// address of another node.
func (g *guard) checkPod(name string, old, pod *core.Pod) error {
	if name == g.plan.Name {
		return nil
	}
	// A worker whose Node has just been deleted may still pass the gate, and owns nothing.
	owned := func(string) bool { return false }
	if node, err := g.nodes.Get(name); err == nil {
		m, isMember := member.FromNode(node.Name, node.Annotations)
		if !isMember || m.ControlPlane() {
			return nil
		}
		owned = func(ip string) bool { return owns(g.plan.Addresses, m.Index, ip) }
	}
	for _, ip := range pod.Status.PodIPs {
		// A node that has joined anew has other addresses than its pods had.
		had := old != nil && slices.Contains(old.Status.PodIPs, ip)
		if !had && !owned(ip.IP) {
			return fmt.Errorf("%s is not an address of the node %s", ip.IP, name)
		}
	}
	return nil
}

func owns(addresses addrs.Plan, index int, text string) bool {
	ip, err := netip.ParseAddr(text)
	return err == nil && slices.ContainsFunc(addresses.Families(), func(f addrs.Family) bool {
		return ip == f.Node(index) || f.PodSlice(index).Contains(ip)
	})
}

// checkVolume lets a worker make and delete only folders of its own. Any other
// volume could name a Secret, or a path on another node.
func (g *guard) checkVolume(ctx context.Context, node string, a admission.Attributes) error {
	volume, _ := a.GetObject().(*core.PersistentVolume)
	if a.GetOperation() == admission.Delete {
		volume, _ = a.GetOldObject().(*core.PersistentVolume)
	}
	if volume == nil || !isOwnFolder(node, volume) {
		return errors.New("a worker may provision only folders of its own")
	} else if a.GetOperation() == admission.Delete {
		return nil
	}
	ref := volume.Spec.ClaimRef
	claim, err := g.admin.CoreV1().PersistentVolumeClaims(ref.Namespace).Get(ctx, ref.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if selected := claim.Annotations[volumehelpers.AnnSelectedNode]; volume.Name != "pvc-"+string(claim.UID) ||
		claim.Annotations[volumehelpers.AnnStorageProvisioner] != storage.Provisioner || selected != "" && selected != node {
		return errors.New("the claim does not wait for a volume of this node")
	}
	return nil
}

func isOwnFolder(node string, v *core.PersistentVolume) bool {
	s := v.Spec
	if s.Local == nil || s.ClaimRef == nil || s.NodeAffinity == nil || s.NodeAffinity.Required == nil ||
		v.Annotations[volumehelpers.AnnSelectedNode] != node || s.Local.Path != nodefs.Volumes+"/"+v.Name {
		return false
	}
	terms := s.NodeAffinity.Required.NodeSelectorTerms
	return len(terms) == 1 && slices.ContainsFunc(terms[0].MatchExpressions, func(r core.NodeSelectorRequirement) bool {
		return r.Key == corev1.LabelHostname && r.Operator == core.NodeSelectorOpIn && slices.Equal(r.Values, []string{node})
	})
}
