//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"kelp/test/images"
)

// newRoot logs root in on a host that has its own /var/lib, in a home that only root can enter.
func newRoot(t *testing.T) (root, other terminal) {
	other = newUser(t, newHost(t), "bob", ordinary)
	u := other.Host.Root()
	u.Home += "/root"
	check(t, os.Mkdir(u.Home, 0o700))
	root = terminal{u, t}.with("HOME="+u.Home, "PATH="+u.Path("bin")+":"+strings.TrimPrefix(u.Env[1], "PATH="))
	check(t, root.Install(kelpBinary, "kelp"))
	// The new account gets an ID from the gap that follows the other user's.
	root.run(`mkdir -m 755 ../var-lib; mount --bind ../var-lib /var/lib
		printf 'SYS_%s_MIN %s\nSYS_%s_MAX %s\n' UID $1 UID $1 GID $1 GID $1 >/etc/login.defs`, fmt.Sprint(other.UID+500))
	return root, other
}

func TestRootsClusterRunsAsAnAccountOfItsOwn(t *testing.T) {
	t.Parallel()
	s, other := newRoot(t)
	s.reportOnFailure()
	s.with("SUDO_UID=1000", "SUDO_USER=ann").fails("kelp up", "leave out sudo", "ann")
	s.fails("kelp status", "kelp up")
	s.equals("getent passwd kelp || ls -A", "bin")

	clusterSpec{config: "  hostCredentials: true\n"}.configure(s)
	s.dockerLogin()
	s.run("chmod 600 kelp.yaml .docker/config.json; mkdir site; echo hello >site/index.html; echo private >secret")
	s.prints(upCommand+" --config kelp.yaml --mount ~/site:/site:ro 2>&1", "runs as the account kelp")
	s.prints("kelp status", "running", "subordinate")
	s.apply(`{apiVersion: v1, kind: Pod, metadata: {name: web, labels: {run: web}}, spec: {hostUsers: false, volumes: [{name: v, hostPath: {path: /site}}],
		containers: [{name: c, image: "` + reg.Private + `/toolbox:1", command: [httpd, -f, -h, /v], volumeMounts: [{name: v, mountPath: /v}]}], terminationGracePeriodSeconds: 0}}`)
	s.write("service.yaml", "{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {type: LoadBalancer, selector: {run: web}, ports: [{port: 8080, targetPort: 80}]}}")
	s.run("chmod 600 service.yaml; kelp kubectl apply -f service.yaml")
	const fetch = "curl -fsS --max-time 5 http://localhost:8080"
	s.eventually(fetch, "hello")
	other.fails(fetch)

	s.step("no process is root's, and none can read root's files", func(s terminal) {
		all, err := s.Host.Processes()
		check(s.t, err)
		for _, p := range all {
			if p.PID != 1 && slices.Contains(p.UIDs[:], 0) {
				s.t.Errorf("%v is root's", p)
			}
		}
		s.equals(fmt.Sprintf("ls -A /proc/%d/root/$HOME | xargs", s.component("keeper").PID), "ca.crt site")
		s.equals("find /var/lib/kelp -user root", "")
	})

	s.step("root's files as arguments", func(s terminal) {
		s.saveImage(images.DockerArchive, "localhost/roots:1", "app.tar")
		s.equals("chmod 600 app.tar; kelp image load app.tar; kelp image load - <app.tar", "localhost/roots:1\nlocalhost/roots:1")
		s.equals(`kelp snapshot save backup.kelp; stat -c '%U %a' backup.kelp $(kelp logs --bundle)`, "root 600\nroot 600")
		s.equals(`mkdir -m 700 src; printf 'FROM localhost/roots:1\nCOPY Dockerfile /\nRUN true\n' >src/Dockerfile
			kelp build -o built.tar src; kelp image save -o saved.tar localhost/src; stat -c '%U %a' built.tar saved.tar`, "localhost/src:latest\nroot 600\nroot 600")
		s.prints(upCommand+" --registry; kelp build -t localhost:5001/app --push src; curl -fsS localhost:5001/v2/_catalog", `["app"]`)
		other.in(s.t).fails("curl -fsS localhost:5001/v2/_catalog")
		s.giveLogin(other, "bob", "--role view -A").eventually("kubectl get pods", "web")
		s.equals("echo typed | kelp shell -- cat", "typed")
		s.useShell("kelp shell")
	})

	s.step("root's programs on the cluster's network", func(s terminal) {
		s.equals("kelp connect -- sh -c 'curl -fsS --max-time 20 web:8080; id -u; stat -c %U "+other.Home+"'", "hello\n0\nbob")
		proxy := s.start("exec kelp proxy")
		proxy.await("listens")
		s.equals("curl -fsS --max-time 20 --proxy localhost:1080 http://web:8080", "hello")
		other.in(s.t).fails("curl -fsS --max-time 20 --proxy localhost:1080 http://web:8080")
	})

	s.step("the settings are remembered", func(s terminal) {
		s.run("kelp down; sum=$(sha256sum backup.kelp); ! kelp snapshot save backup.kelp; sha256sum -c <<<$sum; " + upCommand)
		s.eventually(fetch, "hello")
		s.pull("again", reg.Private+"/server:1", "")
		s.await("--for=condition=Ready pod/again")
	})

	s.step("root takes nothing on trust from the account", func(s terminal) {
		const theirs = "/var/lib/kelp/" + stateDir + "/clusters/kelp/kubeconfig"
		s.run("kelp down --now; sed -i 's|server: .*|server: https://other.test:443|' " + theirs)
		s.fails("kelp kubectl config view", "not for a cluster of kelp's on this host")
		s.run("rm " + theirs + "; " + upCommand)
	})

	s.run("kelp delete --yes")
	s.equals("kubectl config get-contexts -o name", "")
	s.run(fmt.Sprintf("kelp snapshot restore --timeout %v backup.kelp", patience))
	s.prints("kubectl get pods; kelp image list", "web", "localhost/roots:1")
	s.run("kelp down --now")
}
