package balancer

import (
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/tools/record"

	"kelp/internal/contract/addrs"
)

// rig is a cluster whose IPv4 range has 20 addresses for LoadBalancers.
type rig struct {
	controller
	t        *testing.T
	recorded *record.FakeRecorder
	created  int
}

func newRig(t *testing.T) *rig {
	events := record.NewFakeRecorder(100)
	return &rig{t: t, recorded: events, controller: controller{api: fake.NewClientset(), events: events, addresses: addrs.Plan{
		DualStack: true,
		IPv4:      addrs.Family{Services: netip.MustParsePrefix("10.2.0.0/27")},
		IPv6:      addrs.Family{Services: netip.MustParsePrefix("fd02::/112")},
	}}}
}

func (r *rig) check(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) add(name string, edits ...func(*corev1.Service)) {
	r.t.Helper()
	r.created++
	s := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name, ResourceVersion: strconv.Itoa(r.created)},
		Spec:       corev1.ServiceSpec{Type: corev1.ServiceTypeLoadBalancer, IPFamilies: []corev1.IPFamily{corev1.IPv4Protocol}},
	}
	for _, edit := range edits {
		edit(s)
	}
	_, err := r.api.CoreV1().Services("default").Create(r.t.Context(), s, metav1.CreateOptions{})
	r.check(err)
}

func (r *rig) remove(name string) {
	r.t.Helper()
	r.check(r.api.CoreV1().Services("default").Delete(r.t.Context(), name, metav1.DeleteOptions{}))
}

func (r *rig) round() error {
	list, err := r.api.CoreV1().Services("").List(r.t.Context(), metav1.ListOptions{})
	r.check(err)
	var all []*corev1.Service
	for i := range list.Items {
		all = append(all, &list.Items[i])
	}
	return r.sync(r.t.Context(), all)
}

// want checks the addresses in a Service's status, and that each is reserved for it.
func (r *rig) want(name, addresses string) {
	r.t.Helper()
	s, err := r.api.CoreV1().Services("default").Get(r.t.Context(), name, metav1.GetOptions{})
	r.check(err)
	var got []string
	for _, ingress := range s.Status.LoadBalancer.Ingress {
		got = append(got, ingress.IP)
		object, err := r.api.NetworkingV1().IPAddresses().Get(r.t.Context(), ingress.IP, metav1.GetOptions{})
		if err != nil || object.Spec.ParentRef.Name != name || *ingress.IPMode != corev1.LoadBalancerIPModeVIP {
			r.t.Errorf("%s has %v, which is reserved by %v, %v", name, ingress, object, err)
		}
	}
	if strings.Join(got, " ") != addresses {
		r.t.Errorf("%s has %v, want %s", name, got, addresses)
	}
}

func (r *rig) wantEvent(text string) {
	r.t.Helper()
	if len(r.recorded.Events) == 0 || !strings.Contains(<-r.recorded.Events, text) {
		r.t.Errorf("no event says %q", text)
	}
}

func TestAddressesGoInOrderAndStay(t *testing.T) {
	r := newRig(t)
	reserved := r.api.NetworkingV1().IPAddresses()
	_, err := reserved.Create(t.Context(), &networkingv1.IPAddress{ObjectMeta: metav1.ObjectMeta{Name: "10.2.0.29"}}, metav1.CreateOptions{})
	r.check(err)
	r.add("of-a-release", func(s *corev1.Service) {
		s.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{{IP: "127.0.0.1", IPMode: new(corev1.LoadBalancerIPModeProxy)}}
	})
	r.add("foreign", func(s *corev1.Service) { s.Spec.LoadBalancerClass = new("a.test/b") })
	r.add("asks", func(s *corev1.Service) { s.Spec.LoadBalancerIP = "192.0.2.1" })
	r.add("both", func(s *corev1.Service) {
		s.Spec.IPFamilies = []corev1.IPFamily{corev1.IPv6Protocol, corev1.IPv4Protocol}
	})
	r.check(r.round())
	r.want("of-a-release", "10.2.0.30")
	r.want("foreign", "")
	r.want("asks", "10.2.0.28")
	r.want("both", "fd02::fffb 10.2.0.27")
	r.wantEvent("has 10.2.0.28 and not 192.0.2.1")

	r.remove("of-a-release")
	r.check(reserved.Delete(t.Context(), "10.2.0.28", metav1.DeleteOptions{}))
	r.add("late")
	r.check(r.round())
	r.want("asks", "10.2.0.28")
	r.want("late", "10.2.0.26")

	for _, name := range []string{"asks", "both", "late"} {
		r.remove(name)
	}
	r.check(r.round())
	if left, err := reserved.List(t.Context(), metav1.ListOptions{}); err != nil || len(left.Items) != 1 || left.Items[0].Name != "10.2.0.29" {
		t.Errorf("got %v, %v; want only the cluster IP left", left, err)
	}
}

func TestAFullRangeIsReportedAndReused(t *testing.T) {
	r := newRig(t)
	for i := range 21 {
		r.add("s" + strconv.Itoa(i))
	}
	if r.round() == nil {
		t.Error("the round must fail, so that it is tried again")
	}
	r.wantEvent("10.2.0.0/27 has no free address")
	r.want("s19", "10.2.0.11")
	r.want("s20", "")

	r.remove("s3")
	_ = r.round() // It frees the address at its end.
	r.check(r.round())
	r.want("s20", "10.2.0.27")
}

func TestAnotherControllersStatusIsNotFoughtOver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.add("contested")
		replace := func() {
			s, err := r.api.CoreV1().Services("default").Get(t.Context(), "contested", metav1.GetOptions{})
			r.check(err)
			s.Status.LoadBalancer.Ingress = nil
			_, err = r.api.CoreV1().Services("default").UpdateStatus(t.Context(), s, metav1.UpdateOptions{})
			r.check(err)
		}
		for range writeBurst {
			r.check(r.round())
			replace()
		}
		r.add("calm")
		if r.round() == nil {
			t.Error("the round must fail, so that it is tried again")
		}
		r.wantEvent("another controller")
		r.want("contested", "")
		r.want("calm", "10.2.0.29")
		time.Sleep(writeEvery + time.Second)
		r.check(r.round())
		r.want("contested", "10.2.0.30")
	})
}
