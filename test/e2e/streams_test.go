//go:build e2e

package e2e

import "testing"

// kubectl pings every five seconds, and a ping resets a connection that its server has closed.
func TestASlowReaderGetsAllThatACommandPrinted(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.startPod("box", "registry.test/toolbox:1")
	s.equals(`pause() { sleep 12; wc -c; }
		trickle() { for i in $(seq 20); do head -c 1000000; sleep 0.7; done | wc -c; }
		for websockets in true false; do
			for job in "3000000 pause" "9000000 pause" "20000000 trickle"; do
				set -- $job
				echo "$1 $(KUBECTL_REMOTE_COMMAND_WEBSOCKETS=$websockets kubectl exec box -- head -c $1 /dev/zero | $2)" &
			done
		done | sort -n | uniq -c | xargs`, "2 3000000 3000000 2 9000000 9000000 2 20000000 20000000")
}
