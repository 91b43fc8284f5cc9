package publish

import (
	"context"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"

	"kelp/internal/contract/ports"
)

func TestFollowsTheAgent(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	socket := filepath.Join(t.TempDir(), "agent")
	agent, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	context.AfterFunc(ctx, func() { agent.Close() })
	client := fake.NewClientset(balancer(func(s *corev1.Service) { s.Spec.Ports[0].NodePort = 0 }))
	done := make(chan error)
	go func() { done <- run(ctx, node, client, informers.NewSharedInformerFactory(client, 0), socket) }()
	defer func() {
		cancel()
		if err := <-done; err != nil {
			t.Error(err)
		}
	}()

	// Each answer comes from a new agent, which must be sent the set again.
	answer := func(r ports.Result) {
		t.Helper()
		conn, err := agent.Accept()
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close()
		request, err := ports.RequestFormat.Read(conn)
		if err != nil || len(request.Listeners) != 2 {
			t.Fatalf("got %v, %v; want a listener and its spare", request, err)
		}
		r.ID, r.Protocol, r.Port = request.Listeners[0].ID, request.Listeners[0].Protocol, request.Listeners[0].Port
		if err := ports.ReportFormat.Write(conn, ports.Report{Results: []ports.Result{r}}); err != nil {
			t.Fatal(err)
		}
	}
	await := func(reason, text string) {
		t.Helper()
		err := wait.PollUntilContextCancel(ctx, 5*time.Millisecond, true, func(ctx context.Context) (bool, error) {
			events, err := client.CoreV1().Events("default").List(ctx, metav1.ListOptions{})
			return err == nil && slices.ContainsFunc(events.Items, func(e corev1.Event) bool {
				return e.InvolvedObject.Name == "web" && e.Reason == reason && strings.Contains(e.Message, text)
			}), err
		})
		if err != nil {
			t.Fatalf("waiting for %s: %v", reason, err)
		}
	}

	answer(ports.Result{Addresses: []netip.AddrPort{netip.MustParseAddrPort("127.0.0.1:8080")}, URL: "http://127.0.0.1:8080", Moved: "80 is too low"})
	await("Published", "port 80 is open on the host at 127.0.0.1:8080, since 80 is too low; use http://127.0.0.1:8080")
	answer(ports.Result{Reason: ports.PortTaken, Problem: "it is taken", Remedy: "map it", URL: "http://127.0.0.1:30080"})
	await("PortTaken", "it is taken; map it; meanwhile use http://127.0.0.1:30080")
}

func TestOnlySomeChangesBringARound(t *testing.T) {
	services := informers.NewSharedInformerFactory(fake.NewClientset(), 0).Core().V1().Services()
	local := balancer(func(s *corev1.Service) {
		s.Name, s.Spec.ExternalTrafficPolicy = "local", corev1.ServiceExternalTrafficPolicyLocal
	})
	if store := services.Informer().GetStore(); store.Add(balancer()) != nil || store.Add(local) != nil {
		t.Fatal("the cache refuses a Service")
	}
	sliceOf := func(service string) *discoveryv1.EndpointSlice {
		return &discoveryv1.EndpointSlice{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Labels: map[string]string{discoveryv1.LabelServiceName: service}}}
	}
	nodePort := balancer(func(s *corev1.Service) { s.Spec.Type = corev1.ServiceTypeNodePort })
	noNodePort := balancer(func(s *corev1.Service) { s.Spec.Ports[0].NodePort = 0 })
	inside := balancer(func(s *corev1.Service) { s.Spec.Type, s.Spec.Ports[0].NodePort = corev1.ServiceTypeClusterIP, 0 })
	c := controller{node: node, services: services.Lister()}
	for object, want := range map[any]bool{
		nodePort: true, noNodePort: true, inside: false,
		local: true, sliceOf("local"): true, sliceOf("web"): false, sliceOf("none"): false,
		hostPortPod("dns"): true, &corev1.Pod{Spec: corev1.PodSpec{NodeName: node.Name}}: false,
	} {
		if c.matters(object) != want {
			t.Errorf("%v: want %t", object, want)
		}
	}
}
