//go:build e2e

package chaos

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"kelp/test/testhost"
)

// kindOf names a process by its program and, for kelp's own, its role.
func kindOf(p testhost.Process) string {
	name, _, _ := strings.Cut(p.Args[0], ":")
	if name == "" {
		return "a process that is ending"
	}
	name = filepath.Base(name)
	if (name == "kelp" || name == "kelp-kube" || name == "kubelet") && len(p.Args) > 1 {
		name += " " + p.Args[1]
	}
	return name
}

// A footprint counts what a running cluster holds. With the same pods, it must
// be the same whatever happened in between.
type footprint map[string]int

var uniquePart = regexp.MustCompile(`[0-9a-f-]{32,}|access-[0-9a-z]{5}`)

func (u *user) footprint() footprint {
	u.t.Helper()
	f := footprint{}
	for _, p := range u.processes() {
		// The tracer starts when a program needs it, so one that was killed stays away.
		if slices.Contains(p.Args, "internal-trace") {
			continue
		}
		// The database has a process for each client, but one first process.
		if kind := kindOf(p); kind != "postgres" || !strings.Contains(p.Args[0], ":") && u.isFirstInPod(p) {
			f["process "+kind]++
		}
		if kindOf(p) != "kelp-init" {
			continue
		}
		node := u.Host.ProcDir(p.PID)
		u.countMounts(f, node)
		f["links in the node"] = len(lines(node + "/net/dev"))
		f["pods' network records"] = len(names(node + "/root/run/kelp/cni/pods"))
		f["pods' addresses"] = len(slices.DeleteFunc(names(node+"/root/run/kelp/cni/leases"), func(name string) bool {
			_, err := netip.ParseAddr(name)
			return err != nil
		}))
	}
	f["pods' folders"] = len(names(u.Path(dataDir + "/lib/kubelet/pods")))
	f["unfinished files"] = len(names(u.Path(stateDir+"/tmp"))) + len(names(u.Path(dataDir+"/tmp")))
	f["mounts on the host"] = len(lines(u.Host.ProcDir(1) + "/mountinfo"))
	f["ports on the host"] = len(u.ports())
	return f
}

// steadyFootprint is one to compare with: a single look can catch nft or runc at work.
func (u *user) steadyFootprint() (f footprint) {
	u.t.Helper()
	await(u.t, "the cluster to be at rest", func() error {
		f = u.footprint()
		time.Sleep(time.Second)
		if later := u.footprint(); !maps.Equal(f, later) {
			return fmt.Errorf("it had %v, and then %v", f, later)
		}
		return nil
	})
	// A folder that has moved would count as empty, before and after.
	if f["process kelp-init"] != 1 || f["links in the node"] == 0 || f["ports on the host"] == 0 || f["mounts on the host"] == 0 {
		u.t.Fatalf("this is not the footprint of a running cluster: %v", f)
	}
	return f
}

func (u *user) countMounts(f footprint, node string) {
	const sandboxes = "/containerd/io.containerd.grpc.v1.cri/sandboxes/"
	ofDatabase := 0
	for _, mount := range lines(node + "/mountinfo") {
		point := strings.Fields(mount)[4]
		if rest, ok := strings.CutPrefix(point, "/run"+sandboxes); ok &&
			slices.Contains(lines(u.Path(dataDir+"/lib"+sandboxes+filepath.Dir(rest)+"/hostname")), "db-0\n") {
			ofDatabase++
		} else {
			f["mount "+uniquePart.ReplaceAllString(point, "*")]++
		}
	}
	// The kubelet keeps a living pod's last container, for its log, and so that one's sandbox.
	f["mounts in the database's /sandboxes/, past two"] = max(ofDatabase-2, 0)
}

func (u *user) isFirstInPod(p testhost.Process) bool {
	status, _ := os.ReadFile(u.Host.ProcDir(p.PID) + "/status")
	_, rest, _ := strings.Cut(string(status), "NSpid:")
	pids, _, _ := strings.Cut(rest, "\n")
	return strings.HasSuffix(pids, "\t1")
}

func (u *user) ports() []string {
	u.t.Helper()
	return strings.Fields(u.run("ss -Hltun | awk '{print $1 $5}'"))
}

// lines is empty for a process that has ended.
func lines(file string) []string {
	text, _ := os.ReadFile(file)
	return slices.Collect(strings.Lines(string(text)))
}

func names(dir string) (all []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		all = append(all, entry.Name())
	}
	return all
}

// awaitFootprint waits until the cluster holds what it did before, but for the
// kinds that have one of except in their names.
func (u *user) awaitFootprint(before footprint, except ...string) {
	u.t.Helper()
	await(u.t, "leftovers to go", func() error {
		now := u.footprint()
		kinds := maps.Clone(before)
		maps.Copy(kinds, now)
		var errs []error
		for _, kind := range slices.Sorted(maps.Keys(kinds)) {
			if now[kind] != before[kind] && !slices.ContainsFunc(except, func(e string) bool { return strings.Contains(kind, e) }) {
				errs = append(errs, fmt.Errorf("%s: %d, and at first %d", kind, now[kind], before[kind]))
			}
		}
		return errors.Join(errs...)
	})
}

// awaitFreeBlocks waits until no block of IDs is in use. They are freed every few seconds.
func (u *user) awaitFreeBlocks() {
	u.t.Helper()
	await(u.t, "blocks of IDs to be freed", func() error {
		switch s := u.status(); {
		case s.IDBlocks == nil && s.SubordinateIDs > 0:
			return fmt.Errorf("kelp status does not count them: %+v", s)
		case s.IDBlocks != nil && s.IDBlocks.Used > 0:
			return fmt.Errorf("%d are in use", s.IDBlocks.Used)
		}
		return nil
	})
}

// checkNothingLeft checks a user who has deleted their cluster, once they have emptied the cache of pulls too.
func (u *user) checkNothingLeft() {
	u.t.Helper()
	await(u.t, "the last processes to end", func() error { return none("processes", u.processes()) })
	check(u.t, errors.Join(
		none("ports", u.ports()),
		none("files", strings.Fields(u.run(`kelp image prune; find "$KELP_HOME" -mindepth 2 ! -path "*/payloads/lock" ! \( -type d -path "*/image-store/*" \) -print -prune; find ~ /tmp -mindepth 1 ! -user "$USER"`))),
		none("contexts", strings.Fields(u.run("[ ! -e .kube/config ] || grep -o 'kelp-[a-z]*' .kube/config || [ $? = 1 ]"))),
	))
}
