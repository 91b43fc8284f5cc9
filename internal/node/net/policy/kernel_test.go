package policy

import (
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"

	"kelp/internal/node/net/cni"
	"kelp/internal/node/net/cni/cnitest"
)

func TestMain(m *testing.M) { cnitest.Main(m) }

// background runs f until the test ends, or the function it returns is called.
func background(t *testing.T, f func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- f(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(stop)
	return stop
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func policyTables(t *testing.T) []int {
	tables, err := listTables()
	must(t, err)
	return tables
}

// wire sends bare packets between hosts. Raw sockets need no answer and no
// support for SCTP, and see a packet right after the last filter.
type wire struct {
	sockets map[packet]*net.IPConn
	arrived chan uint32
	serial  uint32
}

func (w *wire) attach(t *testing.T, h *cnitest.Host, addrs []netip.Addr) {
	for _, a := range addrs {
		for _, protocol := range someProtocols {
			var conn *net.IPConn
			must(t, h.Do(func() (err error) {
				conn, err = net.ListenIP(fmt.Sprint("ip:", protocolNumbers[protocol]), &net.IPAddr{IP: a.AsSlice()})
				return err
			}))
			t.Cleanup(func() { conn.Close() })
			w.sockets[packet{from: a, protocol: protocol}] = conn
			go func() {
				buf := make([]byte, 256)
				for n, _, err := conn.ReadFrom(buf); err == nil; n, _, err = conn.ReadFrom(buf) {
					if n == 24 {
						w.arrived <- binary.BigEndian.Uint32(buf[20:])
					}
				}
			}()
		}
	}
}

// check waits for each packet that must arrive. One that must not has the time
// of all later ones to show up.
func (w *wire) check(t *testing.T, probes []packet, want func(packet) bool) {
	t.Helper()
	first := w.serial
	for _, p := range probes {
		b := make([]byte, 24)
		binary.BigEndian.PutUint16(b, 999)
		binary.BigEndian.PutUint16(b[2:], p.port)
		binary.BigEndian.PutUint16(b[4:], uint16(len(b)))
		binary.BigEndian.PutUint32(b[20:], w.serial)
		_, err := w.sockets[packet{from: p.from, protocol: p.protocol}].WriteToIP(b, &net.IPAddr{IP: p.to.AsSlice()})
		must(t, err)
		if want(p) {
			select {
			case got := <-w.arrived:
				if got < first {
					t.Fatal("a packet of the round before was let through")
				} else if got != w.serial {
					t.Fatalf("%v was let through", probes[got-first])
				}
			case <-time.After(cnitest.Patience):
				t.Fatalf("%v was dropped", p)
			}
		}
		w.serial++
	}
}

func TestKernelAgreesWithNaive(t *testing.T) {
	background(t, func(ctx context.Context) error {
		return cni.NodeState.ServeGate(ctx, func(context.Context, cni.Attachment) error { return nil })
	})
	w := &wire{sockets: map[packet]*net.IPConn{}, arrived: make(chan uint32, 4096)}
	var local []netip.Addr
	for i := range 3 {
		pod := cnitest.StartPod(t, "a", fmt.Sprint("p", i))
		w.attach(t, pod.Host, pod.Addrs)
		local = append(local, pod.Addrs...)
	}
	attached, err := cni.NodeState.Attachments()
	must(t, err)
	// One more pod is on another node, and so behind eth0.
	far := addresses("10.1.0.2", "fd00:1::2")
	must(t, cnitest.Outside.IP("addr replace 10.1.0.2 dev lo", "addr replace fd00:1::2 dev lo"))
	all := []endpoint{dnsEndpoint(cnitest.Plan), {addrs: far}}
	for _, a := range attached {
		all = append(all, endpoint{link: a.Link, addrs: a.Addrs})
	}
	outside, node := slices.Concat(far, cnitest.Outside.Addrs), slices.Concat(all[0].addrs, cnitest.Node.Addrs)
	w.attach(t, cnitest.Outside, outside)
	w.attach(t, cnitest.Node, node)
	everyone := slices.Concat(local, outside, node)
	probes := slices.Concat(packets(local, everyone), packets(outside, local), packets(cnitest.Node.Addrs, local))

	var e enforcer
	for seed := range uint64(30) {
		t.Log("seed", seed)
		c := generator{rand.New(rand.NewPCG(seed, 1)), everyone}.cluster(all)
		must(t, e.apply(compile(c)))
		w.check(t, probes, func(p packet) bool { return slices.Contains(node, p.from) || naive(c, p) })
		if tables := policyTables(t); len(tables) > 1 {
			t.Fatalf("old tables remain: %v", tables)
		}
		// The same policies, with other labels and ports.
		relabelled := generator{rand.New(rand.NewPCG(seed, 2)), everyone}.cluster(all)
		relabelled.policies = c.policies
		must(t, e.apply(compile(relabelled)))
		w.check(t, probes, func(p packet) bool { return slices.Contains(node, p.from) || naive(relabelled, p) })
	}

	t.Log("rules that are many times the size of a transaction")
	c := generator{rand.New(rand.NewPCG(0, 1)), everyone}.cluster(all)
	c.endpoints[2].namespace = "large"
	big := networkingv1.NetworkPolicyIngressRule{From: []networkingv1.NetworkPolicyPeer{{IPBlock: &networkingv1.IPBlock{CIDR: "::/0"}}}}
	for i := range 5000 {
		big.From[0].IPBlock.Except = append(big.From[0].IPBlock.Except, fmt.Sprintf("2001:db8:%x::/64", i))
		if i < 1000 {
			big.Ports = append(big.Ports, networkingv1.NetworkPolicyPort{Protocol: new(corev1.ProtocolUDP), Port: new(intstr.FromInt(64536 + i))})
		}
	}
	c.namespaces["large"], c.policies = nil, []*networkingv1.NetworkPolicy{{
		ObjectMeta: metav1.ObjectMeta{Namespace: "large"},
		Spec:       networkingv1.NetworkPolicySpec{PolicyTypes: []direction{ingress}, Ingress: []networkingv1.NetworkPolicyIngressRule{big}},
	}}
	must(t, e.apply(compile(c)))
	w.check(t, packets(outside, local), func(p packet) bool { return naive(c, p) })

	t.Log("a table that another hand deleted")
	must(t, deleteTables(e.number))
	big.Ports[0].Port = new(intstr.FromInt(dnsPort))
	c.policies[0].Spec.Ingress = []networkingv1.NetworkPolicyIngressRule{{Ports: big.Ports[:1]}}
	must(t, e.apply(compile(c)))
	must(t, deleteTables(e.number))
	e.verify()
	must(t, e.apply(compile(c)))
	w.check(t, packets(outside, local), func(p packet) bool { return naive(c, p) })

	must(t, e.apply(compile(&cluster{endpoints: all})))
	if tables := policyTables(t); len(tables) > 0 {
		t.Errorf("with no policy, packets still pass %v", tables)
	}
}

func TestControllerFailsClosed(t *testing.T) {
	ctx := t.Context()
	objects := []runtime.Object{&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "a"}}}
	for _, name := range []string{"server", "friend", "stranger"} {
		objects = append(objects, &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "a", Name: name, UID: types.UID(name), Labels: labels.Set{"name": name}},
			Spec:       corev1.PodSpec{NodeName: cnitest.Plan.Name},
		})
	}
	client := fake.NewClientset(objects...)
	// The test decides when the controller hears of a policy.
	news := watch.NewRaceFreeFake()
	client.PrependWatchReactor("networkpolicies", func(clienttesting.Action) (bool, watch.Interface, error) { return !news.IsStopped(), news, nil })
	start := func() func() {
		return background(t, func(ctx context.Context) error {
			return Run(ctx, cnitest.Plan, client, informers.NewSharedInformerFactory(client, 0))
		})
	}
	stop := start()
	stranger := cnitest.StartPod(t, "a", "stranger")

	policy, err := client.NetworkingV1().NetworkPolicies("a").Create(ctx, &networkingv1.NetworkPolicy{
		ObjectMeta: metav1.ObjectMeta{Namespace: "a", Name: "friends"},
		Spec: networkingv1.NetworkPolicySpec{
			PodSelector: metav1.LabelSelector{MatchLabels: labels.Set{"name": "server"}},
			PolicyTypes: []direction{ingress},
			Ingress:     []networkingv1.NetworkPolicyIngressRule{{From: []networkingv1.NetworkPolicyPeer{{PodSelector: &metav1.LabelSelector{MatchLabels: labels.Set{"name": "friend"}}}}}},
		},
	}, metav1.CreateOptions{})
	must(t, err)
	time.AfterFunc(time.Second, func() { news.Add(policy) })
	server := cnitest.StartPod(t, "a", "server")
	server.Serve(t, "server", 80)
	expect := func(when string, from *cnitest.Host, want bool) {
		t.Helper()
		patience := map[bool]time.Duration{true: cnitest.Patience, false: 100 * time.Millisecond}[want]
		for _, a := range server.Addrs {
			// A datagram is sent once, so a late rule cannot make up for its loss.
			if _, err := from.Ask("udp", a, 80, patience); (err == nil) != want {
				t.Errorf("%s: reaching %s should be %t: %v", when, a, want, err)
			}
		}
	}
	expect("as the server starts", stranger.Host, false)
	expect("from the node", cnitest.Node, true)
	friend := cnitest.StartPod(t, "a", "friend")
	expect("as the friend starts", friend.Host, true)

	stop()
	news.Stop()
	expect("with no controller", stranger.Host, false)
	expect("with no controller", friend.Host, true)
	before := policyTables(t)
	start()
	await := func(what string, done func([]int) bool) {
		t.Helper()
		if wait.PollUntilContextTimeout(ctx, 10*time.Millisecond, cnitest.Patience, true, func(context.Context) (bool, error) { return done(policyTables(t)), nil }) != nil {
			t.Fatalf("waiting for %s: %v", what, policyTables(t))
		}
	}
	await("the table to be replaced", func(now []int) bool { return len(now) == 1 && now[0] != before[0] })
	expect("after the restart", stranger.Host, false)

	must(t, client.NetworkingV1().NetworkPolicies("a").Delete(ctx, "friends", metav1.DeleteOptions{}))
	await("the table to go", func(now []int) bool { return len(now) == 0 })
	expect("with no policy", stranger.Host, true)
}

func TestPodsThatStartTogetherAreAllGuarded(t *testing.T) {
	objects := []runtime.Object{
		&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "a"}},
		&networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: "a", Name: "closed"}, Spec: networkingv1.NetworkPolicySpec{PolicyTypes: []direction{ingress}}},
	}
	var pods []*cnitest.Pod
	for i := range 8 {
		name := fmt.Sprint("p", i)
		pods = append(pods, cnitest.NewPod(t, "a", name))
		objects = append(objects, &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "a", Name: name, UID: types.UID(name)},
			Spec:       corev1.PodSpec{NodeName: cnitest.Plan.Name},
		})
	}
	t.Cleanup(func() { must(t, new(enforcer).apply(ruleset{})) })
	client := fake.NewClientset(objects...)
	background(t, func(ctx context.Context) error {
		return Run(ctx, cnitest.Plan, client, informers.NewSharedInformerFactory(client, 0))
	})
	var starts sync.WaitGroup
	for _, p := range pods {
		starts.Go(func() {
			if err := p.Add(); err != nil {
				t.Error(err)
				return
			}
			// Each pod's chain lets its own address in.
			rules, err := exec.Command("nft", "list", "ruleset").CombinedOutput()
			if err != nil || !strings.Contains(string(rules), fmt.Sprint("ip saddr ", p.Addrs[0], " accept")) {
				t.Errorf("%s started with no rules: %v\n%s", p.Addrs[0], err, rules)
			}
		})
	}
	starts.Wait()
}
