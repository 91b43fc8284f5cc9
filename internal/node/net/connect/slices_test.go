package connect

import (
	"net/netip"
	"reflect"
	"testing"

	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kelp/internal/node/net/cni"
	"kelp/internal/node/net/divert"
)

func TestAServiceIsGivenBackWhateverBecomesOfItsProgram(t *testing.T) {
	slice := func(namespace string) *discoveryv1.EndpointSlice {
		return &discoveryv1.EndpointSlice{
			ObjectMeta: metav1.ObjectMeta{
				Namespace: namespace, Name: "web-1", Labels: map[string]string{discoveryv1.LabelServiceName: "web"}, Annotations: map[string]string{"made": "by hand"},
			},
			Endpoints: []discoveryv1.Endpoint{{Addresses: []string{"192.0.2.1"}}, {Addresses: []string{"192.0.2.2"}, Conditions: discoveryv1.EndpointConditions{Ready: new(false)}}},
		}
	}
	programs := []cni.Attachment{{
		Link: "pod-habc", Namespace: "shop", Addrs: []netip.Addr{netip.MustParseAddr("10.244.0.7"), netip.MustParseAddr("fd00::7")},
		Program: &cni.Program{Service: "web", Families: []string{"IPv4"}},
	}}
	plan := func(self string, programs []cni.Attachment, lost string, existing ...*discoveryv1.EndpointSlice) writes {
		t.Helper()
		w, err := planWrites(self, programs, existing, func(node string) bool { return node != lost })
		if err != nil {
			t.Fatal(err)
		}
		return w
	}

	first := plan("a", programs, "", slice("shop"), slice("other"))
	if len(first.create) != 1 || len(first.update) != 1 || first.update[0].Namespace != "shop" || divert.TakesTraffic(first.update[0]) {
		t.Fatalf("want one slice for the program, and the Service's own diverted: %+v", first)
	}
	own, diverted := first.create[0], first.update[0]
	settled := writes{served: true}
	givenBack := writes{remove: []*discoveryv1.EndpointSlice{own}, update: []*discoveryv1.EndpointSlice{slice("shop")}}
	for name, c := range map[string]struct{ got, want writes }{
		"its node, while it runs":         {plan("a", programs, "", own, diverted), settled},
		"another node, while it runs":     {plan("b", nil, "", own, diverted), settled},
		"its node, after it has ended":    {plan("a", nil, "", own, diverted), givenBack},
		"another node, when its is lost":  {plan("b", nil, "a", own, diverted), givenBack},
		"its node, which counts as lost":  {plan("a", programs, "a", own, diverted), givenBack},
		"any node, after half a clean-up": {plan("b", nil, "", diverted), writes{update: givenBack.update}},
	} {
		if len(c.got.create) == 0 {
			c.got.create = nil
		}
		if !reflect.DeepEqual(c.got, c.want) {
			t.Errorf("%s: got %+v, want %+v", name, c.got, c.want)
		}
	}
}
