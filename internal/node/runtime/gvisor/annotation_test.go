package gvisor

import (
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sync/errgroup"

	"kelp/internal/contract/config"
	"kelp/internal/contract/idblock"
	"kelp/internal/node/runtime/idledger"
	"kelp/internal/node/runtime/spec"
	"kelp/test/testns"
)

const block = config.DefaultIDsPerPod

// newSlots is a node with room for so many blocks beside its own.
func newSlots(t *testing.T, blocks uint32, c config.AnnotationPool) slots {
	c.Enabled = true
	lines := []uint32{1, (blocks + 1) * block}
	return slots{c, idblock.Node{UIDs: lines, GIDs: lines}, "add the line ann:1:2", idledger.Ledger(t.TempDir())}
}

func sandbox(value string) *specs.Spec {
	return &specs.Spec{Linux: &specs.Linux{}, Annotations: map[string]string{
		"io.kubernetes.cri.container-type": "sandbox", config.UserNamespaceAnnotation: value,
	}}
}

func mustInject(t *testing.T, p slots, id, bundle string) *specs.Spec {
	t.Helper()
	s := sandbox("true")
	if err := p.inject(t.Context(), s, id, bundle); err != nil {
		t.Fatal(err)
	}
	return s
}

func mustRefuse(t *testing.T, p slots, id, want string) {
	t.Helper()
	s := sandbox("true")
	if err := p.inject(t.Context(), s, id, t.TempDir()); err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("got %v, want an error with %q", err, want)
	}
	if b, err := BlockOf(t.Context(), p.ledger, id); b.Size > 0 || err != nil || !reflect.DeepEqual(s, sandbox("true")) {
		t.Fatalf("the refused sandbox holds %+v (%v), and has the spec %+v", b, err, s.Linux)
	}
}

func TestWanted(t *testing.T) {
	on := newSlots(t, 1, config.AnnotationPool{})
	if !on.wanted(sandbox("true")) {
		t.Error("both gates are open, and the sandbox gets no slot")
	}
	if (slots{}).wanted(sandbox("true")) {
		t.Error("a slot without the operator's switch")
	}
	for _, value := range []string{"", "false", "1", "True", "true "} {
		if on.wanted(sandbox(value)) {
			t.Errorf("a slot for the value %q", value)
		}
	}
	one := []specs.LinuxIDMapping{{HostID: 7, Size: 1}}
	for name, change := range map[string]func(*specs.Spec){
		"no annotations":         func(s *specs.Spec) { s.Annotations = nil },
		"an app container":       func(s *specs.Spec) { s.Annotations["io.kubernetes.cri.container-type"] = "container" },
		"the caller's UIDs":      func(s *specs.Spec) { s.Linux.UIDMappings = one },
		"the caller's GIDs":      func(s *specs.Spec) { s.Linux.GIDMappings = one },
		"the caller's namespace": func(s *specs.Spec) { s.Linux.Namespaces = []specs.LinuxNamespace{{Type: specs.UserNamespace}} },
	} {
		s := sandbox("true")
		if change(s); on.wanted(s) {
			t.Errorf("a slot with %s", name)
		}
	}
}

func TestInjectCountsFromTheBasesAndRepeats(t *testing.T) {
	p := newSlots(t, 9, config.AnnotationPool{UIDBase: 100000, GIDBase: 200000})
	mustInject(t, p, "a", t.TempDir())
	bundle := t.TempDir()
	s := mustInject(t, p, "b", bundle)
	want := &specs.Linux{
		Namespaces:  []specs.LinuxNamespace{{Type: specs.UserNamespace}},
		UIDMappings: []specs.LinuxIDMapping{{HostID: 100000 + block, Size: block}},
		GIDMappings: []specs.LinuxIDMapping{{HostID: 200000 + block, Size: block}},
	}
	if !reflect.DeepEqual(s.Linux, want) || s.Annotations[slotAnnotation] != "1" {
		t.Fatalf("got %+v and %v, want %+v in slot 1", s.Linux, s.Annotations, want)
	}
	if again := mustInject(t, p, "b", bundle); !reflect.DeepEqual(again, s) {
		t.Fatalf("the same sandbox got %+v, then %+v", s.Linux, again.Linux)
	}
}

func TestAFullPoolRecovers(t *testing.T) {
	p, bundle := newSlots(t, 9, config.AnnotationPool{PoolSize: 2}), t.TempDir()
	mustInject(t, p, "deleted", t.TempDir())
	mustInject(t, p, "crashed", bundle)
	mustRefuse(t, p, "c", "exhausted: all 2 slots")
	if err := p.ledger.Release(t.Context(), ownerOf("deleted")); err != nil {
		t.Fatal(err)
	}
	mustInject(t, p, "c", t.TempDir())
	mustRefuse(t, p, "d", "poolSize")
	if err := os.Remove(bundle); err != nil {
		t.Fatal(err)
	}
	mustInject(t, p, "d", t.TempDir())
}

func TestRefusals(t *testing.T) {
	mustRefuse(t, newSlots(t, 0, config.AnnotationPool{RangeSize: block}), "a", "add the line ann:1:2")
	mustRefuse(t, newSlots(t, 1, config.AnnotationPool{UIDBase: block, GIDBase: 2 * block}), "a", "slot 0 is out of range")
	mustRefuse(t, newSlots(t, 1, config.AnnotationPool{UIDBase: 1<<32 - block, GIDBase: block}), "a", "overflow")

	p := newSlots(t, 9, config.AnnotationPool{})
	mustInject(t, p, "a", t.TempDir())
	mustInject(t, p, "b", t.TempDir())
	p.config.PoolSize = 1
	mustRefuse(t, p, "b", "slot 1 is out of range")
}

func TestSlotsAvoidEachOtherAndPods(t *testing.T) {
	// The slots are out of step with the pods' blocks.
	p, anchor := newSlots(t, 64, config.AnnotationPool{UIDBase: 100000, GIDBase: 100000, PoolSize: 60}), t.TempDir()
	var racers errgroup.Group
	for i := range 20 {
		racers.Go(func() error { return p.inject(t.Context(), sandbox("true"), fmt.Sprint(i), anchor) })
		racers.Go(func() error {
			_, err := p.ledger.Acquire(t.Context(), idblock.New(p.node, config.UserNamespaces{}), fmt.Sprint("pod/", i), anchor, idledger.Needs{})
			return err
		})
	}
	if err := racers.Wait(); err != nil {
		t.Fatal(err)
	}
	leases, err := p.ledger.Sweep(t.Context())
	if err != nil || len(leases) != 40 {
		t.Fatalf("%d leases, %v", len(leases), err)
	}
	for i, a := range leases {
		for _, b := range leases[:i] {
			if a.Overlaps(b.Block) {
				t.Errorf("%+v overlaps %+v", a, b)
			}
		}
	}
}

func TestAnAppContainerGetsItsSandboxsMappings(t *testing.T) {
	testns.NeedIDs(t)
	p, bundle := newSlots(t, 1, config.AnnotationPool{}), t.TempDir()
	pod := mustInject(t, p, "pod", t.TempDir())
	app := sandbox("true")
	app.Process = &specs.Process{}
	app.Annotations["io.kubernetes.cri.container-type"], app.Annotations["io.kubernetes.cri.sandbox-id"] = "container", "pod"
	for _, err := range []error{os.Mkdir(bundle+"/rootfs", 0o755), os.Chown(bundle+"/rootfs", block, block), spec.Write(bundle, app), fit(t.Context(), p, "app", bundle)} {
		if err != nil {
			t.Fatal(err)
		}
	}
	if got, err := spec.Read(bundle); err != nil || !reflect.DeepEqual(got.Linux, pod.Linux) {
		t.Fatalf("got %+v, %v; want %+v", got, err, pod.Linux)
	}
}
