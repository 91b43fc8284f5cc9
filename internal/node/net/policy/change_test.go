package policy

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"kelp/internal/contract/nodefs"
	"kelp/internal/node/net/cni/cnitest"
	"kelp/internal/node/net/nft"
)

// manyApps has a pod for each app, and a policy that lets the next app reach it.
// The first pod is of the app first.
func manyApps(count, first int) *cluster {
	c := &cluster{namespaces: map[string]labels.Set{"a": nil}, endpoints: []endpoint{dnsEndpoint(cnitest.Plan)}}
	app := func(i int) labels.Set { return labels.Set{"app": fmt.Sprint(i)} }
	for i := range count {
		c.endpoints = append(c.endpoints, endpoint{namespace: "a", labels: app(i), link: fmt.Sprint(nodefs.PodLinkPrefix, i), addrs: []netip.Addr{netip.AddrFrom4([4]byte{10, 1, 1, byte(i)})}})
		c.policies = append(c.policies, &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: "a"}, Spec: networkingv1.NetworkPolicySpec{
			PodSelector: metav1.LabelSelector{MatchLabels: app(i)}, PolicyTypes: []direction{ingress},
			Ingress: []networkingv1.NetworkPolicyIngressRule{{
				From:  []networkingv1.NetworkPolicyPeer{{PodSelector: &metav1.LabelSelector{MatchLabels: app((i + 1) % count)}}},
				Ports: []networkingv1.NetworkPolicyPort{{Port: new(intstr.FromInt(1000 + i))}},
			}},
		}})
	}
	c.endpoints[1].labels = app(first)
	return c
}

func TestTheCostFollowsTheChange(t *testing.T) {
	messages := func(policies int) int {
		c, ok := planChange(kernelTable(1), render(compile(manyApps(policies, 0))), render(compile(manyApps(policies, 5))))
		if !ok {
			t.Fatalf("under %d policies, one label needs a new table", policies)
		}
		return len(slices.Concat(c...))
	}
	if few, many := messages(10), messages(200); few != many || many > maxMessages {
		t.Errorf("one label takes %d messages under 10 policies, and %d under 200", few, many)
	}
}

// A guard that is emptied in one transaction and filled in the next would let everything pass.
func TestManyGuardsChangeAtOnceOrNotInPlace(t *testing.T) {
	before, after := manyApps(50, 0), manyApps(50, 0)
	after.policies[0].Spec.PodSelector = metav1.LabelSelector{}
	if _, ok := planChange(kernelTable(1), render(compile(before)), render(compile(after))); ok {
		t.Error("50 guards are changed in place")
	}
}

func TestChangesLeaveWhatANewTableHas(t *testing.T) {
	words := func(e enforcer) []string {
		text, err := exec.Command("nft", "list", "table", "inet", kernelTable(e.number).Name).CombinedOutput()
		if err != nil {
			t.Fatalf("%v: %s", err, text)
		}
		// The kernel lists chains and sets in the order of their making.
		return slices.Sorted(slices.Values(strings.Fields(strings.NewReplacer(",", "", kernelTable(e.number).Name, "").Replace(string(text)))))
	}
	all := []endpoint{dnsEndpoint(cnitest.Plan)}
	for i := range 4 {
		all = append(all, endpoint{link: fmt.Sprint(nodefs.PodLinkPrefix, i), addrs: addresses(fmt.Sprint("10.1.1.", i+2), fmt.Sprint("fd00:1::", i+2))})
	}
	var e enforcer
	defer func() { must(t, e.apply(ruleset{})) }()
	g := generator{rand.New(rand.NewPCG(1, 1)), all[1].addrs}
	for round := range 20 {
		c := g.cluster(all[:3+round%3])
		c.policies = append(c.policies, g.policy(), g.policy(), g.policy())
		rs, was := compile(c), e.number
		if must(t, e.apply(rs)); was == 0 || e.number == 0 {
			continue
		} else if e.number != was {
			t.Fatalf("round %d: a small change made a new table", round)
		}
		changed := words(e)
		e = enforcer{}
		if must(t, e.apply(rs)); !slices.Equal(changed, words(e)) {
			t.Fatalf("round %d: the changed table differs from a new one", round)
		}
	}
}

// BenchmarkLabelChange has 200 policies, beside a table with the chains of some Services.
func BenchmarkLabelChange(b *testing.B) {
	for _, services := range []int{0, 2000} {
		b.Run(fmt.Sprint(services, "-services"), func(b *testing.B) {
			var others, cleanUp nft.Script
			others.Add("add table ip services")
			for i := range 2 * services {
				others.Add("add chain ip services chain-%d", i)
				others.Add("add rule ip services chain-%d tcp dport %[1]d accept", i)
			}
			var e enforcer
			clusters := []*cluster{manyApps(200, 0), manyApps(200, 5)}
			err := errors.Join(others.Run(b.Context()), e.apply(compile(clusters[1])))
			before := cpuTime()
			for i := 0; b.Loop(); i++ {
				err = errors.Join(err, e.apply(compile(clusters[i%2])))
			}
			b.ReportMetric((cpuTime()-before).Seconds()*1e3/float64(b.N), "cpu-ms/op")
			cleanUp.Add("delete table ip services")
			if err := errors.Join(err, e.apply(ruleset{}), cleanUp.Run(b.Context())); err != nil {
				b.Fatal(err)
			}
		})
	}
}

func cpuTime() time.Duration {
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_SELF, &usage) // These arguments cannot fail.
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
