//go:build e2e

package chaos

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"
)

func TestFullDisk(t *testing.T) {
	u := newUser(t, "carol")
	u.run("mkdir " + stateDir)
	_, err := u.Host.Root().Run(t.Context(), "mount", "--no-mtab", "-t", "tmpfs", "-o", fmt.Sprintf("size=1500m,uid=%d,gid=%d", u.UID, u.GID), "disk", u.Path(stateDir))
	check(t, err)
	u.create("")
	l := u.startLoad()

	// fill takes all the room, and again whatever the node has freed.
	fill := func() { u.run("cat /dev/zero >>$KELP_HOME/filler || true") }
	says := func(command, want string) error {
		if said, _ := u.try(command); !strings.Contains(said, want) {
			return fmt.Errorf("$ %s\n%s\nwant %q", command, said, want)
		}
		return nil
	}
	makeRoom := func(pod string) {
		t.Helper()
		u.run("rm $KELP_HOME/filler; " + upCommand)
		await(t, "writes", l.flowing())
		u.runPod(pod)
		l.verify(u, l.acknowledged())
	}

	t.Log("the disk fills while the cluster runs")
	await(t, "etcd to run out of room", func() error {
		fill()
		if _, err := u.try(`kelp kubectl create configmap large-$RANDOM$RANDOM --request-timeout 10s --from-file large=<(head -c 1000000 /dev/urandom)`); err == nil {
			return errors.New("a large object was accepted")
		}
		return nil
	})
	for _, command := range []string{"kelp status", "kelp up --timeout 1m"} {
		await(t, "a clear message", func() error { fill(); return says(command, "free some space") })
	}
	fill()
	if said := u.run("kelp status"); u.status().Healthy || strings.Count(said, "iB free") != 1 || regexp.MustCompile(`(?m)\.go:\d+( \+0x\w+)?$`).MatchString(said) {
		t.Errorf("want one figure for the free space, and no stack frame:\n%s", said)
	}
	makeRoom("first")

	t.Log("the disk is full when the cluster stops, and when it should start")
	fill()
	u.run("kelp down")
	fill()
	check(t, says(upCommand, "free some space"))
	makeRoom("second")

	t.Log("a full disk does not keep the cluster from being deleted")
	fill()
	u.run("kelp delete --yes")
	u.checkNothingLeft()
	t.Log(l)
}
