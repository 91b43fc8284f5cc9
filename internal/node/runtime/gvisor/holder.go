package gvisor

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"kelp/internal/contract/nodefs"
	"kelp/internal/node/runtime/podinfo"
	"kelp/internal/node/runtime/spec"
)

const (
	// runscRoot is where gVisor's shim has runsc keep its containers.
	runscRoot = nodefs.ContainerdState + "/runsc/k8s.io"
	// holderPrefix starts a holder's ID, and the name of its bundle in the sandbox's.
	holderPrefix = "holder-"
	// holderTimeout bounds the wait for the first copy of the mirrored volumes.
	holderTimeout = time.Minute
	// followPeriod is how often a holder looks for changes, since no event of the
	// node's reaches a sandbox.
	followPeriod = time.Second
)

// hold starts a holder: a container that Kubernetes does not know of, which makes
// the shares' file systems. The gofer that serves them must last as long as the
// sandbox, and an app's ends with its container.
func (sh shares) hold(ctx context.Context, app *specs.Spec, appID string, fresh []int, flags map[string]string) (err error) {
	id := holderPrefix + appID
	bundle := filepath.Join(sh.bundle, id)
	s := sh.holderSpec(app, fresh)
	if err := makeRoot(s, filepath.Join(bundle, "rootfs")); err != nil {
		return err
	}
	log, err := os.Create(filepath.Join(bundle, "log"))
	if err != nil {
		return err
	}
	defer log.Close()
	ready, stdout, err := os.Pipe()
	if err != nil {
		return err
	}
	defer ready.Close()
	defer stdout.Close()
	run := func(args ...string) error {
		cmd := runsc(ctx, flags, args...)
		cmd.Stdout, cmd.Stderr = stdout, log
		return cmd.Run()
	}
	defer func() {
		if err != nil {
			said, _ := os.ReadFile(log.Name())
			err = fmt.Errorf("%w: %.1000s", err, strings.TrimSpace(string(said)))
		}
	}()

	// runsc gives a mount that has a hint no gofer, and goes by the spec that it is
	// created with. The sandbox goes by the one that the gofer reads at the start.
	unhinted := *s
	unhinted.Mounts = slices.Clone(s.Mounts)
	for i, m := range unhinted.Mounts {
		if m.Type == "bind" {
			if unhinted.Mounts[i].Source, err = filepath.EvalSymlinks(m.Source); err != nil {
				return err
			}
		}
	}
	if err := spec.Write(bundle, &unhinted); err != nil {
		return err
	}
	if err := run("create", "--bundle", bundle, id); err != nil {
		return err
	}
	if err := spec.Write(bundle, s); err != nil {
		return err
	}
	if err := run("start", id); err != nil || len(s.Process.Args) == 1 {
		return err
	}
	if err := errors.Join(stdout.Close(), ready.SetReadDeadline(time.Now().Add(holderTimeout))); err != nil {
		return err
	}
	_, err = bufio.NewReader(ready).ReadString('\n')
	return err
}

// makeRoot makes a holder's root with its mount points, which a gofer that has a
// block of IDs could not add.
func makeRoot(s *specs.Spec, root string) error {
	err := os.MkdirAll(filepath.Join(root, "etc"), 0o755)
	for _, m := range s.Mounts {
		if path := filepath.Join(root, m.Destination); m.Destination == s.Process.Args[0] {
			err = errors.Join(err, os.WriteFile(path, nil, 0o644))
		} else {
			err = errors.Join(err, os.MkdirAll(path, 0o755))
		}
	}
	return err
}

// holderSpec is a container with the app's IDs that only waits, or follows changes.
func (sh shares) holderSpec(app *specs.Spec, fresh []int) *specs.Spec {
	bind := func(source, destination, mode string) specs.Mount {
		return specs.Mount{Destination: destination, Type: "bind", Source: source, Options: []string{"rbind", mode}}
	}
	var mounts []specs.Mount
	var followed []string
	for _, i := range fresh {
		kind, at := sh.all[i].Kind, fmt.Sprint("/shares/", i)
		if kind == podinfo.Mirror {
			mounts = append(mounts, sharedMount(specs.Mount{Destination: at}, sh.source(i)))
		} else {
			mounts = append(mounts, bind(sh.source(i), at, "rw"))
		}
		if kind != podinfo.Scratch {
			// With the dot, this source is not the hint's.
			mounts = append(mounts, bind(sh.source(i)+"/.", at+"-original", "ro"))
			followed = append(followed, string(kind), at+"-original", at)
		}
	}
	args := []string{"/pause"}
	if len(followed) > 0 {
		args = append([]string{"/" + program, "follow"}, followed...)
	}
	caps := []string{"CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID"}
	s := &specs.Spec{
		Version: app.Version,
		Root:    &specs.Root{Path: "rootfs", Readonly: true},
		Process: &specs.Process{
			Args: args, Cwd: "/", Env: []string{"GOMAXPROCS=1"},
			Capabilities: &specs.LinuxCapabilities{Bounding: caps, Effective: caps, Permitted: caps},
		},
		Mounts:      append(mounts, bind(nodefs.Bin+args[0], args[0], "ro")),
		Annotations: map[string]string{"io.kubernetes.cri.container-type": "container", sandboxID: app.Annotations[sandboxID]},
		Linux: &specs.Linux{
			Namespaces:  []specs.LinuxNamespace{{Type: specs.PIDNamespace}},
			UIDMappings: app.Linux.UIDMappings, GIDMappings: app.Linux.GIDMappings,
		},
	}
	if userns := spec.Namespace(app, specs.UserNamespace); userns != nil {
		s.Linux.Namespaces = append(s.Linux.Namespaces, *userns)
	}
	return s
}

// follow is a holder's program. It brings the node's changes to each share, given
// as its kind, its original and its mount, and writes a line once it first has.
func follow(ctx context.Context, args []string, ready io.Writer) error {
	var steps []func() error
	for share := range slices.Chunk(args, 3) {
		step := func() error { return mirror(share[1], share[2]) }
		if podinfo.Kind(share[0]) == podinfo.Claim {
			step = (&refresher{original: share[1], shared: share[2]}).look
		}
		if err := step(); err != nil {
			return err
		}
		steps = append(steps, step)
	}
	if _, err := fmt.Fprintln(ready); err != nil {
		return err
	}
	for tick := time.Tick(followPeriod); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-tick:
		}
		for _, step := range steps {
			_ = step() // The files may be changing, and the next look tries again.
		}
	}
}

// forgetHolders removes runsc's records of the holders of a sandbox that has ended.
func forgetHolders(ctx context.Context, bundle string) (err error) {
	holders, _ := filepath.Glob(filepath.Join(bundle, holderPrefix+"*"))
	for _, holder := range holders {
		if said, failed := runsc(ctx, nil, "delete", "--force", filepath.Base(holder)).CombinedOutput(); failed != nil {
			err = errors.Join(err, fmt.Errorf("%w: %s", failed, said))
		}
	}
	return err
}

func runsc(ctx context.Context, flags map[string]string, args ...string) *exec.Cmd {
	all := []string{"--root=" + runscRoot}
	for name, value := range flags {
		all = append(all, "--"+name+"="+value)
	}
	return exec.CommandContext(ctx, nodefs.Bin+"/runsc", append(all, args...)...)
}
