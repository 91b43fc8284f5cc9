// Command kelp-kube is everything in kelp that links Kubernetes, etcd or
// containerd. Its first argument says which part it is.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"
	_ "time/tzdata" // for CronJobs with a time zone

	"kelp/internal/contract/imagereport"
	"kelp/internal/contract/mixed"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/podstop"
	"kelp/internal/contract/rotation"
	"kelp/internal/contract/setup"
	"kelp/internal/host/kube/enrol"
	"kelp/internal/host/kube/kubectl"
	"kelp/internal/node/builder/buildcache"
	"kelp/internal/node/containerd"
	"kelp/internal/node/containerd/image"
	"kelp/internal/node/controlplane"
	"kelp/internal/node/controlplane/backup"
	"kelp/internal/node/controlplane/configure"
	"kelp/internal/node/daemons"
	"kelp/internal/node/daemons/nodeapi"
	"kelp/internal/node/kubelet"
	"kelp/internal/node/net/cni"
	"kelp/internal/sys/idle"
	"kelp/internal/sys/ready"
	"kelp/internal/sys/supervise"
	"kelp/internal/sys/wire"
)

func main() {
	if len(os.Args) > 1 && os.Args[1] == "kubectl" && filepath.Base(os.Args[0]) != "kubectl" {
		os.Args = os.Args[1:]
	}
	if filepath.Base(os.Args[0]) == "kubectl" {
		kubectl.Main()
		return
	}
	os.Exit(supervise.Fatal(os.Stderr, run(os.Args[1:])))
}

func run(args []string) error {
	if len(args) == 1 && args[0] == mixed.EnrolCommand {
		return enrol.Main(context.Background(), os.Stdin, os.Stdout)
	}
	supervisor := ready.Claim()
	n, err := plan.Load()
	if err != nil {
		return err
	}
	if len(args) == 0 {
		return errors.New("want a command")
	}
	if err := supervisor.ServeHealth(nodefs.Sockets, args[0]); err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer stop()

	switch args[0] {
	case nodefs.ControlPlane:
		go idle.ReleaseMemory(ctx, idle.MemoryOptions{})
		go idle.ReduceWakeups(ctx, controlplane.IdleOptions(n))
		return controlplane.Run(ctx, n, supervisor)
	case nodefs.Node:
		_ = os.WriteFile("/proc/self/comm", []byte(os.Args[0]), 0) // It is only for ps and pgrep.
		go idle.ReleaseMemory(ctx, idle.MemoryOptions{Bursts: true})
		go idle.ReduceWakeups(ctx, idle.WakeupOptions{TimerSlack: idle.LongSlack}) // DNS must not wait for a core.
		if err := backup.RestoreImages(ctx, n, supervisor); err != nil {
			return err
		}
		return daemons.Run(ctx, n, supervisor)
	case nodefs.Containerd:
		go idle.ReleaseMemory(ctx, idle.MemoryOptions{Bursts: true})
		if err := cni.Install(n); err != nil {
			return err
		}
		return containerd.Run(ctx, n, supervisor)
	case podstop.Command:
		return kubelet.StopPods(ctx, n, os.Stdin, os.Stdout)
	case "snapshot":
		return backup.Save(ctx, n, os.Stdin, os.Stdout)
	case rotation.Command:
		return answer(rotation.NotesFormat)(rotate(ctx, n, args[1:]))
	case "image-load":
		return answer(imagereport.LoadFormat)(nodeapi.LoadImages(ctx, n, args[1:], os.Stdin))
	case "image-rm":
		return answer(imagereport.RemovalFormat)(nodeapi.RemoveImages(ctx, n, args[1:], os.Stdin))
	case "image-pull":
		return answer(imagereport.LoadFormat)(nodeapi.PullImages(ctx, n, args[1:], os.Stdin))
	case "image-prune":
		return answer(imagereport.LoadFormat)(nodeapi.PruneImages(ctx, n, slices.Contains(args, imagereport.AllFlag)))
	case "image-save":
		return image.Save(ctx, args[1:], os.Stdout)
	case buildcache.AdoptCommand:
		return answer(imagereport.LoadFormat)(nodeapi.AdoptBuilt(ctx, n, os.Stdin))
	case setup.Command:
		return configure.Run(ctx, n, os.Stdin)
	case "image-list":
		return answer(imagereport.ListFormat)(nodeapi.ListImages(ctx, n, args[1:]))
	}
	return fmt.Errorf("unknown command %q", args[0])
}

// answer returns a function that prints a command's result, unless it has failed.
func answer[T any](format wire.Format[T]) func(T, error) error {
	return func(result T, err error) error {
		if err != nil {
			return err
		}
		return format.Write(os.Stdout, result)
	}
}
