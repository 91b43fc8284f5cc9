package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"kelp/internal/contract/nodefs"
	"kelp/internal/host/keeper"
	"kelp/internal/host/state"
	"kelp/internal/sys/logfile"
)

var (
	hostLogs = []string{keeper.Keeper, keeper.Agent, keeper.Init}
	nodeLogs = []string{nodefs.ControlPlane, nodefs.Containerd, nodefs.Node, nodefs.BuilderLog}
	// Components names the logs of a cluster.
	Components = slices.Concat(hostLogs, nodeLogs)
)

// sharedLogs says in which process each upstream component runs.
var sharedLogs = map[string]string{
	"etcd": nodefs.ControlPlane, "apiserver": nodefs.ControlPlane, "controller-manager": nodefs.ControlPlane, "scheduler": nodefs.ControlPlane,
	"kubelet": nodefs.Node, "proxy": nodefs.Node, "dns": nodefs.Node, "coredns": nodefs.Node,
}

// FindLog returns the log that a user means by name.
func FindLog(name string) (string, error) {
	if slices.Contains(Components, name) {
		return name, nil
	} else if shared, ok := sharedLogs[strings.TrimPrefix(name, "kube-")]; ok {
		return shared, nil
	}
	return "", fmt.Errorf("no component %q; there are %s", name, strings.Join(Components, ", "))
}

// LogOptions select what Logs prints.
type LogOptions struct {
	// Components are the logs to print. With several, each line starts with its log's name.
	Components []string
	// Tail, if not negative, is how many old lines to print of each.
	Tail   int
	Follow bool
}

// Logs prints logs, whether or not the cluster runs.
func Logs(ctx context.Context, c state.Cluster, o LogOptions, out io.Writer) error {
	if _, err := load(c); errors.Is(err, ErrNotFound) {
		return err
	}
	var mu sync.Mutex
	var follows []func(context.Context) error
	for _, name := range o.Components {
		// A link in the node's data must not lead even to the folder above it.
		top, dir := c.Node().Logs(), "."
		if slices.Contains(nodeLogs, name) {
			top, dir = c.Node().Data(), strings.TrimPrefix(nodefs.Logs, nodefs.Var+"/")
		}
		root, err := os.OpenRoot(top)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		defer root.Close()
		reader := logfile.NewReader(root, dir, name)
		defer reader.Close()
		prefix := ""
		if len(o.Components) > 1 {
			prefix = name + " | "
		}
		emit := func(line string) {
			mu.Lock()
			defer mu.Unlock()
			_, _ = io.WriteString(out, prefix+line+"\n")
		}
		if err := readTail(reader, o.Tail, emit); err != nil {
			return fmt.Errorf("read the log of %s: %w", name, err)
		}
		follows = append(follows, func(ctx context.Context) error { return reader.Follow(ctx, emit) })
	}
	if !o.Follow {
		return nil
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, follow := range follows {
		group.Go(func() error { return follow(ctx) })
	}
	return group.Wait()
}

func readTail(reader *logfile.Reader, tail int, emit func(string)) error {
	if tail < 0 {
		return reader.ReadAll(emit)
	}
	var last []string
	err := reader.ReadAll(func(line string) {
		if last = append(last, line); len(last) > tail {
			last = last[1:]
		}
	})
	for _, line := range last {
		emit(line)
	}
	return err
}
