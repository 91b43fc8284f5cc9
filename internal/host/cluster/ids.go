package cluster

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"kelp/internal/host/probe"
	"kelp/internal/host/sandbox/userns"
	"kelp/internal/host/state"
)

// Checks judges the host for a cluster, whose IDs are settled if it exists.
func Checks(c state.Cluster, caps probe.Capabilities) []probe.Check {
	record, _ := c.Load() // The caller reports a damaged one.
	return checksFor(c, record, caps)
}

func checksFor(c state.Cluster, record *state.Record, caps probe.Capabilities) []probe.Check {
	if record == nil || caps.RealRoot || !caps.Namespaces.OK() {
		return caps.Checks()
	}
	if record.Node.IDs.Single() {
		caps.StaysSingle = Command(c, "delete")
	}
	checks := caps.Checks()
	if _, err := keepIDs(c, record.Node.IDs, caps); err != nil {
		for i := range checks {
			if checks[i].Name == probe.IDsCheck {
				checks[i] = probe.Check{Name: probe.IDsCheck, Level: probe.Failed, Detail: err.Error()}
			}
		}
	}
	return checks
}

// keepIDs returns the IDs with which a cluster goes on. Every ID that it had
// keeps its meaning, or its files would change owners. One that was made with a
// single ID stays so, since its images and volumes have no other owner.
func keepIDs(c state.Cluster, had userns.IDs, caps probe.Capabilities) (userns.IDs, error) {
	refuse := func(cause, remedy string) (userns.IDs, error) {
		return had, fmt.Errorf("cluster %q cannot start, and is left as it is: %s; %s, or make a new cluster with another --name", c.Name, cause, remedy)
	}
	uid, gid := had.UIDs[0].Start, had.GIDs[0].Start
	switch cause, remedy := caps.Obstacle(); {
	case caps.User.UID != uid:
		return refuse(fmt.Sprintf("its files belong to UID %d, and yours is %d", uid, caps.User.UID), "run kelp as that user")
	case caps.User.GID != gid:
		return refuse(fmt.Sprintf("its files belong to group %d, and your primary group is now %d", gid, caps.User.GID), "switch to that group with newgrp")
	case had.Single():
		return had, nil
	case !caps.MapIDs.OK() || !caps.IDs.Single() && cause != "":
		return refuse("it has files of subordinate IDs, and "+cause, remedy)
	}
	uids, uidErr := had.UIDs.Extend(caps.IDs.UIDs)
	gids, gidErr := had.GIDs.Extend(caps.IDs.GIDs)
	if uidErr != nil || gidErr != nil {
		return refuse("it has files of IDs that you no longer hold", "ask the admin to restore "+lostIDs(had, caps.IDs))
	}
	return userns.IDs{UIDs: uids, GIDs: gids}, nil
}

// lostIDs spells the subordinate IDs of had that granted lacks; "" if none.
func lostIDs(had, granted userns.IDs) string {
	var parts []string
	if lost := had.UIDs[1:].Without(granted.UIDs); len(lost) > 0 {
		parts = append(parts, fmt.Sprintf("%s in /etc/subuid", lost))
	}
	if lost := had.GIDs[1:].Without(granted.GIDs); len(lost) > 0 {
		parts = append(parts, fmt.Sprintf("%s in /etc/subgid", lost))
	}
	return strings.Join(parts, " and ")
}

// explainLeftovers adds the way out to a failure to remove dir, if what is left
// has another owner than the user.
func explainLeftovers(dir string, failure error) error {
	_ = filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err != nil {
			return nil
		}
		info, err := entry.Info()
		if err != nil {
			return nil
		}
		st := info.Sys().(*syscall.Stat_t)
		if int(st.Uid) == os.Getuid() && int(st.Gid) == os.Getgid() {
			return nil
		}
		failure = fmt.Errorf("%w\nFiles of UID %d and GID %d are left, which only subordinate IDs can remove; "+
			"ask the admin to restore yours and run kelp delete again, or to remove that folder", failure, st.Uid, st.Gid)
		return fs.SkipAll
	})
	return failure
}
