//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"kelp/test/testhost"
)

// grant replaces the subordinate IDs of the host's only user.
func (s terminal) grant(count uint32) {
	s.t.Helper()
	for _, file := range []string{"/etc/subuid", "/etc/subgid"} {
		check(s.t, s.Host.WriteFile(file, fmt.Sprintf("%s:%d:%d\n", s.Name, s.FirstSubID, count), 0o644))
	}
}

func TestSingleIDAndAGrantThatChanges(t *testing.T) {
	t.Parallel()
	// Like one that is not set-UID, this newuidmap is of no use.
	const breakHelper = `printf '#!/bin/sh\necho not permitted; exit 1\n' >bin/newuidmap; chmod +x bin/newuidmap`
	s := newCluster(t, clusterSpec{user: testhost.UserOptions{}, prepare: func(s terminal) { s.run(breakHelper) }})

	s.step("a new cluster does without newuidmap", func(s terminal) {
		s.prints("kelp status", "single", "newuidmap")
		s.run("kelp shell -- sh -c 'echo kept >/data/file; chown 7 /data/file'; kelp down; rm bin/newuidmap")
	})
	s.step("it stays single when subordinate IDs can be had", func(s terminal) {
		s.prints(upCommand+" 2>&1", "made with a single ID", "kelp delete")
		s.equals("kelp status -o json | jq .subordinateIDs", "0")
		s.equals("kelp shell -- sh -c 'cat /data/file; stat -c %u /data/file'", "kept\n0")
		s.run("kelp delete --yes")
	})

	const owners = "kelp shell -- stat -c %u:%g /data/private/file"
	s.run(upCommand + "; kelp shell -- sh -c 'mkdir -m 700 /data/private; touch /data/private/file; chown -R 5000:6000 /data/private'; kelp down")
	s.step("a cluster that has lost IDs is refused", func(s terminal) {
		s.grant(1000)
		restore := fmt.Sprintf("restore %d:64536 in /etc/subuid", s.FirstSubID+1000)
		s.fails(upCommand, restore, "--name")
		s.prints("! kelp doctor", restore)
		s.grant(0)
		s.fails(upCommand, fmt.Sprintf("restore %d:65536 in /etc/subuid", s.FirstSubID))
		s.grant(s.SubIDs)
		s.fails(breakHelper+"; "+upCommand, "newuidmap", "--name")
		s.run("rm bin/newuidmap")
	})
	s.step("with the IDs back, its owners are as they were", func(s terminal) {
		s.run(upCommand)
		s.equals(owners, "5000:6000")
		s.run("kelp down")
	})
	s.step("delete says what it needs", func(s terminal) {
		s.grant(0)
		s.fails("kelp delete --yes", "Files of UID", "run kelp delete again")
		s.run("kelp delete --yes --name other")
		s.grant(s.SubIDs)
		s.equals("kelp delete --yes; ls -A ~/.local/share/kelp/tmp", "")
	})
}
