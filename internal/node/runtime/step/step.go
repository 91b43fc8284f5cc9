// Package step is runc for a build's steps. It fits each spec to the node as containerd does
// a pod's, and on a single ID answers the step's calls about IDs and owners.
package step

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"syscall"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	"github.com/opencontainers/runtime-spec/specs-go"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/shell"
	"kelp/internal/node/runtime/fakeowner"
	"kelp/internal/node/runtime/intercept"
	"kelp/internal/node/runtime/pidlimit"
	"kelp/internal/node/runtime/singleid"
	"kelp/internal/node/runtime/spec"
	"kelp/internal/node/runtime/tracer"
)

const (
	runc = nodefs.Bin + "/runc"
	// fromInit comes before runc's arguments in the process that init has started.
	fromInit = "from-init"
)

// Main takes runc's arguments, and returns its exit code.
func Main(ctx context.Context, args []string) int {
	code, err := run(ctx, args)
	if err != nil {
		fmt.Fprintln(os.Stderr, "kelp:", err)
		return 1
	}
	return code
}

func run(ctx context.Context, args []string) (int, error) {
	i := slices.Index(args, "--bundle")
	if i < 0 || i+1 == len(args) {
		return 0, syscall.Exec(runc, append([]string{"runc"}, args...), os.Environ())
	}
	node, err := spec.NodeIDs()
	if err != nil {
		return 0, err
	} else if singleid.Applies(node) && args[0] != fromInit {
		return askInit(ctx, args)
	}
	bundle := args[i+1]
	s, err := spec.Read(bundle)
	if err != nil {
		return 0, err
	}
	pids, err := pidlimit.Load()
	if err != nil {
		return 0, err
	}
	pidlimit.Cap(s.Process, pids.ForUser(s))
	// BuildKit leaves it out for a rootless builder, whose steps have no network of their own.
	s.Mounts = append(s.Mounts, specs.Mount{Destination: "/sys", Type: "sysfs", Source: "sysfs", Options: []string{"nosuid", "noexec", "nodev", "ro"}})
	// A user may have only 200 keys, and each step would take one.
	args = slices.Insert(args, i, "--no-new-keyring")
	if singleid.Applies(node) {
		return runWithOneID(ctx, bundle, s, args[1:])
	} else if err := errors.Join(spec.CheckUser(s, node), spec.Write(bundle, s)); err != nil {
		return 0, err
	}
	return 0, syscall.Exec(runc, append([]string{"runc"}, args...), os.Environ())
}

// askInit runs the step as a child of init. The builder has a seccomp listener of its
// own, and none of its children can have a second.
func askInit(ctx context.Context, args []string) (int, error) {
	conn, err := net.Dial("unix", nodefs.Sockets+"/"+nodefs.InitSocketName)
	if err != nil {
		return 0, err
	}
	return shell.Run(ctx, conn, shell.Request{Args: append([]string{nodefs.StepRunner, fromInit}, args...)}, shell.Streams{Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr})
}

func runWithOneID(ctx context.Context, bundle string, s *specs.Spec, args []string) (int, error) {
	tracer.ReapChildren()
	var t tracer.Tracer
	ids, err := singleid.Fit(s.Root.Path, s, &t)
	if err != nil {
		return 0, err
	}
	defer ids.Close()
	owners := &fakeowner.Keeper{Who: ids.Caller}
	calls, err := intercept.Listen(ctx, bundle+"/seccomp", s.Linux, &t, ids.Feature(ctx), owners.Feature())
	if err != nil {
		return 0, err
	}
	defer calls.Close()
	if err := spec.Write(bundle, s); err != nil {
		return 0, err
	}
	cmd := exec.Command(runc, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	exits, err := reaper.Default.Start(cmd)
	if err != nil {
		return 0, err
	}
	code, err := reaper.Default.Wait(cmd, exits)
	return code, errors.Join(err, owners.Finish())
}
