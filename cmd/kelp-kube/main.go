// Command kelp-kube is everything in kelp that links Kubernetes, etcd or
// containerd. Its first argument says which part it is.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"

	"kelp/internal/foreign"
	"kelp/internal/kube/backup"
	"kelp/internal/kube/containerd"
	"kelp/internal/kube/controlplane"
	"kelp/internal/kube/enrol"
	"kelp/internal/kube/kubectl"
	"kelp/internal/kube/node"
	"kelp/internal/kube/nodeapi"
	"kelp/internal/layout"
	"kelp/internal/net/cni"
	"kelp/internal/plan"
	"kelp/internal/ready"
	"kelp/internal/supervise"
	"kelp/internal/trim"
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
	if len(args) == 1 && args[0] == foreign.EnrolCommand {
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
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer stop()
	go trim.Run(ctx)

	switch args[0] {
	case layout.ControlPlane:
		go trim.Doze(ctx)
		return controlplane.Run(ctx, n, supervisor)
	case layout.Node:
		go trim.Pace(ctx)
		return node.Run(ctx, n, supervisor)
	case layout.Containerd:
		go trim.Pace(ctx)
		if err := cni.Install(n); err != nil {
			return err
		}
		return containerd.Run(ctx, n, supervisor.Ready)
	case "stop-pods":
		return node.StopPods(ctx)
	case "snapshot":
		return backup.Save(ctx, n, os.Stdout, slices.Contains(args, "--volumes"))
	case "image-load":
		return answer(nodeapi.LoadImages(ctx, n, args[1:], os.Stdin))
	case "image-list":
		return answer(nodeapi.ListImages(ctx, n, args[1:]))
	}
	return fmt.Errorf("unknown command %q", args[0])
}

func answer(v any, err error) error {
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(v)
}
