//go:build e2e

package e2e

import (
	"flag"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"kelp/test/images"
	"kelp/test/testhost"
)

var traefik = flag.String("traefik", "", "the `folder` with Traefik, its chart and Gateway API's definitions")

func TestIngress(t *testing.T) {
	if *traefik == "" {
		t.Skip("make test-ingress runs this")
	}
	const page = "docs/ingress.md"
	image, err := images.Traefik(t.Context(), filepath.Join(*traefik, "traefik"))
	check(t, err)
	nginx := images.Nginx
	nginx.Name = "library/nginx:latest"
	check(t, reg.Push(t.Context(), image))
	check(t, reg.Push(t.Context(), nginx))
	s := newCluster(t, clusterSpec{config: fmt.Sprintf("    docker.io: {mirrors: ['http://%s']}", reg.Plain)})
	for _, name := range []string{"traefik-chart.tgz", "standard-install.yaml"} {
		check(t, s.CopyFile(filepath.Join(*traefik, name), name))
	}
	s.run("tar -xzf traefik-chart.tgz")
	s.write("image.sh", fmt.Sprintf(`helm() { command helm "$@" %s; }`, strings.Join(image.ChartValues(reg.TLS), " ")))
	s = s.with("BASH_ENV=" + s.Path("image.sh"))

	s.step("the chart with no values", func(s terminal) {
		s.run("helm install plain ./traefik --wait")
		s.eventually("curl -sk http://localhost:8080 https://localhost:8443 | grep -c '404 page not found'", "2")
		s.run("command helm uninstall plain --wait")
	})
	s.step("the page's commands", func(s terminal) {
		out := s.follow(page, "## Install Traefik")
		if !containsAll(out, []string{"http://127.0.0.1:8080", "https://127.0.0.1:8443"}) || strings.Count(out, "<h1>Welcome to nginx") != 2 {
			s.t.Errorf("they printed:\n%s", out)
		}
	})
	s.step("pods reach the address in each status", func(s terminal) {
		address := s.balancerAddrs("traefik --namespace traefik")[0].String()
		s.eventually("kubectl get ingress web -o jsonpath={..ingress..ip}", address)
		s.eventually("kubectl get gateway traefik-gateway --namespace traefik -o jsonpath={..addresses..value}", address)
		s.startPodSpec("client", fmt.Sprintf(`hostAliases: [{ip: %s, hostnames: [ingress.localhost, route.localhost]}]
containers: [{name: c, image: registry.test/server:1}]`, address))
		s.equals("for name in ingress route; do kubectl exec client -- server get https://$name.localhost; done", "200 OK\n200 OK")
	})

	friend := newUser(t, newHost(t), "bob", testhost.UserOptions{SubIDs: testhost.NoSubIDs})
	friend.write("tls.crt", s.run("cat tls.crt"))
	seesClient := func(s terminal) {
		for _, name := range []string{"ingress", "route"} {
			friend.in(s.t).eventually(fmt.Sprintf(`echo "<$(curl -sf --cacert tls.crt --resolve %s.localhost:8443:%s https://%[1]s.localhost:8443/header/X-Real-Ip)>"`, name, s.Host.IPv4),
				"<"+friend.Host.IPv4.String()+">")
		}
	}
	s.step("Traefik sees the client's address", func(s terminal) {
		s.run(upCommand + ` --publish-address 0.0.0.0
			kubectl set image deployment/web nginx=registry.test/server:1
			kubectl patch service web -p '{"spec": {"ports": [{"port": 80, "targetPort": 8080}]}}'`)
		seesClient(s)
	})
	s.step("also as a DaemonSet", func(s terminal) {
		s.run("helm upgrade traefik ./traefik --namespace traefik --wait --reuse-values --set deployment.kind=DaemonSet")
		s.eventually(`echo "<$(kubectl get pods --namespace traefik -o jsonpath={..ownerReferences..kind})>"`, "<DaemonSet>")
		seesClient(s)
	})
}
