//go:build vm

package vm

import (
	"strings"
	"testing"

	"kelp/test/images"
)

// TestConformanceWithCgroups runs those of upstream's conformance tests that read
// a container's limits from its cgroup, and so cannot pass on a host without any.
// One more needs dummy links, which not every kernel has.
func TestConformanceWithCgroups(t *testing.T) {
	const e2e = "../../build/conformance/e2e.test"
	s := newUser(asRoot(t), "cora")
	s.run(up)
	k := s.kube()
	for ref := range strings.FieldsSeq(k.run(e2e + " --list-images | grep /busybox:")) {
		archive, err := images.Toolbox.Archive(t.Context(), images.DockerArchive, ref)
		check(t, err)
		s.feed(archive, "kelp image load -")
	}
	k.run(e2e+` --ginkgo.no-color --ginkgo.silence-skips --ginkgo.focus 'Pod InPlace Resize .*\[Conformance\]|PrivilegedPod should enable'`, "4 Passed | 0 Failed")
}
