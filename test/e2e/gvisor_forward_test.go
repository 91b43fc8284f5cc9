//go:build e2e

package e2e

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"regexp"
	"slices"
	"strconv"
	"testing"

	"kelp/test/testhost"
)

// forwardedPod listens only on its loopback. At 7001 it is slow to read, and answers
// with a checksum once the client has finished.
const forwardedPod = `containers:
- name: main
  image: registry.test/server:1
  command: [sh, -c, 'echo page >/tmp/index.html; httpd -p 127.0.0.1:7000 -h /tmp; httpd -p [::1]:7002 -h /tmp; exec server slow-sum 127.0.0.1:7001']`

func TestGVisorPortForward(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	for name, more := range map[string]string{"plain": "", "own-users": "hostUsers: false\n"} {
		s.step(name, func(s terminal) {
			s.apply(gvisorPod{name: name, spec: more + forwardedPod}.String())
			s.eventually("kubectl logs "+name, "listening")
			forward := s.start("exec kubectl port-forward --address 127.0.0.1 $1 :7000 :7001 :7002 :7003", name)
			var local []int
			for _, match := range regexp.MustCompile(`:(\d+) ->`).FindAllStringSubmatch(forward.await("-> 7003"), -1) {
				port, err := strconv.Atoi(match[1])
				check(s.t, err)
				local = append(local, port)
			}
			for _, port := range []int{local[0], local[2]} {
				if got := s.fetch(fmt.Sprint("http://127.0.0.1:", port)); got != "page\n" {
					s.t.Errorf("got %q", got)
				}
			}

			data, c := netRandom(16<<20), netConnect(s.t, s, "tcp", netLoopback, local[1]).(*net.TCPConn)
			_, err := c.Write(data)
			check(s.t, err)
			check(s.t, c.CloseWrite())
			if got, err := io.ReadAll(c); err != nil || string(got) != fmt.Sprintf("%x", sha256.Sum256(data)) {
				s.t.Errorf("the pod's checksum of the upload is %q, %v", got, err)
			}

			netConnect(s.t, s, "tcp", netLoopback, local[3])
			forward.await("127.0.0.1:7003: connect: connection refused")
		})
	}
	waitFor(t, func() error {
		if slices.ContainsFunc(s.processes(), func(p testhost.Process) bool { return slices.Contains(p.Args, "--exec-fd=3") }) {
			return errors.New("the process that forwards ports is still there")
		}
		return nil
	})
}
