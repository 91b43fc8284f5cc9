//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"kelp/test/images"
	"kelp/test/testhost"
)

func TestImageLoadReachesEveryNode(t *testing.T) {
	t.Parallel()
	s := newFirstHost(t, clusterSpec{flags: "--nodes 2"})
	bob := s.addWorker("bob", clusterSpec{user: testhost.UserOptions{SubIDs: testhost.NoSubIDs}})
	all := []string{"kelp", "kelp-2", bob.Host.Name}
	s = s.with("BOB=" + bob.Host.Name)
	holders := func(s terminal, tag string, nodes ...string) string {
		return s.run(`for node in "${@:2}"; do list=$(kelp image list --node $node); if [[ $list = *"localhost/spread:$1 "* ]]; then echo $node; fi; done | xargs`,
			append([]string{tag}, nodes...)...)
	}
	wantOn := func(s terminal, tag, want string) {
		s.t.Helper()
		if got := holders(s, tag, all...); got != want {
			s.t.Errorf("the image %s is on %q, want %q", tag, got, want)
		}
	}
	for tag := range strings.FieldsSeq("all chosen first") {
		s.saveImage(images.OCIArchive, "localhost/spread:"+tag, tag+".tar")
	}

	s.step("from a pipe, to all", func(s terminal) {
		s.equals("cat all.tar | kelp image load -", "localhost/spread:all")
		for _, node := range all {
			s.createPod("on-"+node, fmt.Sprintf("nodeName: %s\ncontainers: [{name: main, image: localhost/spread:all, imagePullPolicy: Never}]", node))
		}
		s.await("--for=condition=Ready pods --all")
	})
	s.step("to chosen nodes", func(s terminal) {
		s.fails("kelp image load --node kelp,nowhere chosen.tar", `no node "nowhere"`, "kelp-2")
		s.run("kelp image load --node $BOB chosen.tar")
		wantOn(s, "chosen", bob.Host.Name)
	})
	s.step("a bad archive", func(s terminal) {
		s.fails("head -c 2000000 first.tar | kelp image load -", "3 of 3 nodes failed", "truncated")
	})
	s.step("a worker loads into itself alone", func(s terminal) {
		bob := bob.in(s.t)
		bob.saveImage(images.OCIArchive, "localhost/spread:own", "own.tar")
		bob.fails("kelp image load --node kelp own.tar", "is a worker")
		bob.fails("kelp image list --node kelp", "is a worker")
		bob.prints("kelp image load own.tar 2>&1", "localhost/spread:own", "the other nodes' images stay as they are")

		// Nor does a node take images with a worker's certificates, or with any token.
		s.run("kubectl create clusterrolebinding mighty --clusterrole cluster-admin --serviceaccount default:default")
		bob = bob.with("IP="+s.internalIP("kelp-2"), "TOKEN="+s.run("kubectl create token default"))
		for _, as := range []string{"/etc/kelp/kubelet.kubeconfig $IP", "/etc/kelp/node-addons.kubeconfig $IP", "/dev/null $IP --token $TOKEN"} {
			bob.fails(askNode+"ask "+as+" create --raw /images --filename - <<<archive", "may not POST /images")
		}
		wantOn(s, "own", bob.Host.Name)
	})
	s.step("a node is down", func(s terminal) {
		s.run("kelp down --name kelp-2")
		s.fails("kelp image load --node kelp-2 first.tar", "it is down or out of reach")
		s.prints("kelp image load first.tar 2>&1", "kelp-2: it is down or out of reach, and catches up when it is back")
		if got := holders(s, "first", "kelp", bob.Host.Name); got != "kelp "+bob.Host.Name {
			s.t.Errorf("the image is on %q only", got)
		}
	})
}
