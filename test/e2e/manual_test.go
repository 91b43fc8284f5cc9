//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"kelp/test/images"
)

var shellBlock = regexp.MustCompile("(?s)```sh\n(.*?)```")

// patientCurl stands in for a reader, who is slower than any cluster, and
// would try again.
const patientCurl = "curl() { until command curl --fail \"$@\"; do sleep 0.2; done; }\n"

// follow types the sh blocks of a page from a heading on, and returns what
// they print.
func (s terminal) follow(page, heading string) string {
	s.t.Helper()
	return s.followUntil(page, heading, "\x00")
}

// followUntil is follow that ends at a later heading.
func (s terminal) followUntil(page, heading, end string) string {
	s.t.Helper()
	text, err := os.ReadFile("../../" + page)
	check(s.t, err)
	_, rest, _ := strings.Cut(string(text), heading+"\n")
	rest, _, _ = strings.Cut(rest, end+"\n")
	var out []string
	for _, block := range shellBlock.FindAllStringSubmatch(rest, -1) {
		out = append(out, s.run(patientCurl+block[1]))
	}
	return strings.Join(out, "\n")
}

func TestCommandsOfTheManual(t *testing.T) {
	t.Parallel()
	// The reader has a way to Docker Hub, an image of their own, and a site.
	nginx := images.Nginx
	nginx.Name = "library/nginx:latest"
	check(t, reg.Push(t.Context(), nginx))
	s := newCluster(t, clusterSpec{config: fmt.Sprintf("    docker.io: {mirrors: ['http://%s']}", reg.Plain)})
	s.saveImage(images.DockerArchive, "localhost/app:1", "app.tar")
	s.configurePodman()
	s.run("podman load --input app.tar")
	s.write("site/index.html", "my own site")

	if out := s.follow("README.md", "## A first app"); !strings.Contains(out, "Welcome to nginx") {
		t.Errorf("the README's app did not answer:\n%s", out)
	}
	if out := s.follow("docs/guide.md", "# Guide"); !containsAll(out, []string{"pod/app condition met", "my own site", ".tar.gz"}) {
		t.Errorf("the guide's commands printed:\n%s", out)
	}
}

// writeSite gives the user a Dockerfile that serves the file index.html on port 8080.
func (s terminal) writeSite(base, page string) {
	s.write("Dockerfile", "FROM "+base+"\nCOPY index.html /site/\nCMD trap exit TERM; httpd -f -p 8080 -h /site & wait\n")
	s.write(".dockerignore", "*\n!index.html\n")
	s.write("index.html", page)
}

func TestTheManualsBuildAndCIJob(t *testing.T) {
	t.Parallel()
	s := newUser(t, newHost(t), "ann", ordinary)
	// kind's file has no place for the test registry's CA.
	s.write("ca.crt", reg.CA)
	s = s.with("SSL_CERT_FILE=" + s.Path("ca.crt"))
	s.writeSite(reg.TLS+"/toolbox:1", "my own site")
	s.write("kind.yaml", "{kind: Cluster, apiVersion: kind.x-k8s.io/v1alpha4}")
	if out := s.follow("docs/kind.md", "## A CI job"); !strings.Contains(out, "my own site") {
		t.Errorf("the job printed:\n%s", out)
	}
	s.awaitNoProcess()
	s.reportOnFailure()
	s.run(upCommand)
	s.followUntil("docs/building.md", "## kelp build", "## The registry")
	s.eventually("kubectl exec deployment/app -- cat /site/index.html", "my own site")
}
