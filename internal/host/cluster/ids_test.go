package cluster

import (
	"reflect"
	"strings"
	"testing"

	"kelp/internal/contract/config"
	"kelp/internal/host/probe"
	"kelp/internal/host/sandbox/userns"
	"kelp/internal/host/state"
)

func TestKeepIDs(t *testing.T) {
	with := func(ranges ...userns.Range) userns.IDs {
		m := append(userns.Map{{Start: 1000, Count: 1}}, ranges...)
		return userns.IDs{UIDs: m, GIDs: m}
	}
	old, earlier := userns.Range{Start: 200000, Count: 100}, userns.Range{Start: 100000, Count: 50}
	ann := probe.User{UID: 1000, GID: 1000}
	for name, c := range map[string]struct {
		had, want userns.IDs
		caps      probe.Capabilities
		refusal   string
	}{
		"single stays single": {had: with(), want: with(), caps: probe.Capabilities{User: ann, IDs: with(old)}},
		"new IDs go last":     {had: with(old), want: with(old, earlier), caps: probe.Capabilities{User: ann, IDs: with(earlier, old)}},
		"moved":               {had: with(old), caps: probe.Capabilities{User: ann, IDs: with(earlier)}, refusal: "restore 200000:100 in /etc/subuid and 200000:100 in /etc/subgid"},
		"withdrawn":           {had: with(old), caps: probe.Capabilities{User: ann, IDs: with()}, refusal: "restore 200000:100"},
		"no helper":           {had: with(old), caps: probe.Capabilities{User: ann, IDs: with(), MapIDs: "missing"}, refusal: "install newuidmap"},
		"moved to NFS":        {had: with(old), caps: probe.Capabilities{User: ann, IDs: with(old), Inside: probe.Inside{Chown: "denied"}}, refusal: "KELP_HOME"},
		"another group":       {had: with(), caps: probe.Capabilities{User: probe.User{UID: 1000, GID: 50}, IDs: with()}, refusal: "newgrp"},
	} {
		got, err := keepIDs(state.Cluster{Name: "kelp"}, c.had, c.caps)
		if c.refusal == "" && (err != nil || !reflect.DeepEqual(got, c.want)) || c.refusal != "" && (err == nil || !strings.Contains(err.Error(), c.refusal)) {
			t.Errorf("%s: got %v, %v", name, got, err)
		}
	}
}

func TestAFolderThatHoldsNoOwnersGivesASingleID(t *testing.T) {
	caps := usualHost()
	caps.Inside.Chown = "denied"
	record, err := decideRecord(state.Cluster{}, nil, config.Config{}, caps, nil)
	if err != nil || !record.Node.IDs.Single() {
		t.Errorf("got %v, %v", record.Node.IDs, err)
	}
	checks := caps.Checks()
	if warnings := strings.Join(probe.Warnings(checks), "\n"); probe.Refusal(checks) != nil || !strings.Contains(warnings, "cannot hold files of subordinate IDs") {
		t.Errorf("got %v", checks)
	}
}
