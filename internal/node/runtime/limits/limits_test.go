package limits

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
)

func resources(memory, quota int64, period uint64) *specs.LinuxResources {
	return &specs.LinuxResources{Memory: &specs.LinuxMemory{Limit: &memory}, CPU: &specs.LinuxCPU{Quota: &quota, Period: &period}}
}

func TestAnUpdateChangesOnlyWhatItNames(t *testing.T) {
	old := Limits{Memory: 5, Quota: 150_000}
	for want, r := range map[Limits]*specs.LinuxResources{
		old:                         {CPU: &specs.LinuxCPU{Shares: new(uint64(2))}},
		{}:                          resources(-1, -1, Period),
		{Memory: 7, Quota: 1000}:    resources(7, 1000, Period),
		{Memory: 7, Quota: 250_000}: resources(7, 25_000, 10_000),
		{Memory: 9, Quota: 150_000}: {Memory: &specs.LinuxMemory{Limit: new(int64(9))}},
	} {
		if got := old.With(r); got != want {
			t.Errorf("got %+v, want %+v", got, want)
		}
	}
	for quota, want := range map[uint64]int{0: 0, 1000: 1, 100_000: 1, 100_001: 2} {
		if got := (Limits{Quota: quota}).Cores(); got != want {
			t.Errorf("a quota of %d gives %d cores, want %d", quota, got, want)
		}
	}
}

func TestAListOfCoresReadsBack(t *testing.T) {
	if got := (CPUs{0, 1, 2, 3, 6, 8, 9}).String(); got != "0-3,6,8-9" {
		t.Errorf("got %s", got)
	}
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		cpus := CPUs(slices.Sorted(slices.Values(random.Perm(20)[:1+random.IntN(20)])))
		if got := parseCPUs(cpus.String() + "\n"); !slices.Equal(got, cpus) {
			t.Fatalf("seed %d: %v reads back as %v", seed, []int(cpus), []int(got))
		}
	}
}

func TestControllersMayShareAHierarchy(t *testing.T) {
	got := hierarchiesIn("5:memory:/a:b\n3:cpu,cpuacct:/\n0::/\n")
	if want := "map[cpu:cpu,cpuacct cpuacct:cpu,cpuacct memory:memory]"; fmt.Sprint(got) != want {
		t.Errorf("got %v, want %s", got, want)
	}
}

// container returns the spec of an ordinary container with limits.
func container() *specs.Spec {
	return &specs.Spec{
		Mounts: []specs.Mount{{Type: "sysfs", Destination: "/sys"}, {Type: "cgroup", Destination: "/sys/fs/cgroup"}, {Type: "bind", Destination: "/data"}},
		Linux: &specs.Linux{
			Resources: resources(1<<20, 50_000, Period), MaskedPaths: []string{"/sys/firmware"},
			Namespaces: []specs.LinuxNamespace{{Type: specs.CgroupNamespace}},
		},
	}
}

func TestWhereAContainerFindsItsLimits(t *testing.T) {
	v1Host := Node{Hierarchies: []string{"memory", "cpu"}}
	login := Node{Files: []string{"cgroup.controllers", "cgroup.procs", "memory.max", "memory.peak"}}
	privileged := func(s *specs.Spec) { s.Linux.MaskedPaths, s.Linux.Namespaces = nil, nil }
	for name, c := range map[string]struct {
		node   Node
		change func(*specs.Spec)
		want   string
	}{
		"cgroup v1":               {v1Host, nil, "online cgroup memory memory cpu cpu"},
		"a login under cgroup v2": {login, nil, "online cgroup.controllers memory.max"},
		"the root of cgroup v2":   {Node{Files: []string{"cgroup.controllers"}}, nil, "online cgroup"},
		"only memory delegated":   {Node{Controllers: []string{"memory"}, Files: login.Files}, nil, "online cgroup.controllers"},
		"only cpu delegated":      {Node{Controllers: []string{"cpu"}, Files: login.Files}, nil, "cgroup"},
		"both delegated":          {Node{Controllers: []string{"cpu", "memory"}}, nil, ""},
		"privileged":              {login, privileged, "cgroup.controllers memory.max"},
		"privileged, with no limit": {v1Host, func(s *specs.Spec) {
			privileged(s)
			s.Linux.Resources = nil
		}, ""},
		"the node's own /sys": {v1Host, func(s *specs.Spec) { s.Mounts[2].Destination = "/sys" }, ""},
	} {
		s, bundle := container(), t.TempDir()
		if c.change != nil {
			c.change(s)
		}
		if _, err := Mount(s, bundle, c.node); err != nil {
			t.Fatal(err)
		}
		var got []string
		for _, m := range s.Mounts[2 : len(s.Mounts)-1] {
			got = append(got, filepath.Base(m.Destination))
			if _, err := os.Stat(m.Source); err != nil && !strings.HasPrefix(m.Source, hierarchiesDir) || !slices.Contains(m.Options, "ro") {
				t.Errorf("%s: %+v is not a read-only mount of a file that exists: %v", name, m, err)
			}
		}
		if strings.Join(got, " ") != c.want {
			t.Errorf("%s: got mounts at %q, want %q", name, got, c.want)
		}
	}
}

// Go's runtime opens cpu.max once, and reads it again and again.
func TestAnOpenFileFollowsTheLimit(t *testing.T) {
	bundle := t.TempDir()
	if _, err := Mount(container(), bundle, Node{CPUs: CPUs{0, 1}}); err != nil {
		t.Fatal(err)
	}
	open, err := os.Open(filepath.Join(bundle, folder, v2, "cpu.max"))
	if err != nil {
		t.Fatal(err)
	}
	defer open.Close()
	files := Open(bundle)
	for quota, want := range map[uint64]string{100_000: "100000 100000\n", 1_200_000: "1200000 100000\n", 0: "max 100000\n"} {
		if err := files.Show(Figures{Limits: Limits{Quota: quota}, CPUs: CPUs{1}}); err != nil {
			t.Fatal(err)
		}
		text := make([]byte, 64)
		if n, _ := open.ReadAt(text, 0); string(text[:n]) != want {
			t.Errorf("got %q, want %q", text[:n], want)
		}
	}
	if got := CPUsOf(bundle); !slices.Equal(got, CPUs{1}) {
		t.Errorf("the container is on %v, want 1", got)
	}
}
