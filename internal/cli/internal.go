package cli

import (
	"context"
	"io"
	"os"
	"os/signal"
	"syscall"

	"kelp/internal/host/cluster"
	"kelp/internal/host/connect"
	"kelp/internal/host/delegation"
	"kelp/internal/host/keeper"
	"kelp/internal/host/net/agent"
	"kelp/internal/host/net/mesh"
	"kelp/internal/host/probe"
	"kelp/internal/host/proxy"
	"kelp/internal/host/sandbox/userns"
	"kelp/internal/host/state"
	"kelp/internal/host/stoppednode"
	"kelp/internal/sys/supervise"
)

// runInternal runs kelp in one of the roles in which it starts itself.
func runInternal(args []string, streams Streams) (code int, ok bool) {
	if len(args) == 0 {
		return 0, false
	}
	var err error
	switch role := args[0]; {
	case role == userns.Entry:
		err = userns.Enter(args[1:])
	case role == keeper.Entry:
		// It has logged its own failure.
		if daemon("kelp-keeper", keeper.Main) != nil {
			return 1, true
		}
	case role == delegation.IdleEntry:
		_, err = io.Copy(io.Discard, streams.In)
	case role == agent.Entry:
		err = daemon("kelp-agent", agent.Main)
	case role == mesh.Entry:
		err = daemon("kelp-mesh", mesh.Main)
	case role == connect.Entry:
		_ = os.WriteFile("/proc/self/comm", []byte("kelp-connect"), 0)
		return plainly(streams, connect.Main(os.Stderr)), true
	case role == proxy.Entry:
		return plainly(streams, serveProxy(args[1:], streams.Err)), true
	case role == probe.TrialEntry && len(args) == 2:
		err = probe.RunTrials(context.Background(), args[1], streams.Out)
	case role == cluster.RemoveEntry && len(args) == 2:
		return plainly(streams, cluster.Remove(args[1])), true
	case role == cluster.ExtractEntry && len(args) == 2:
		return plainly(streams, cluster.Extract(streams.In, args[1])), true
	case role == stoppednode.Entry:
		return plainly(streams, stoppednode.Main(context.Background(), streams.In, streams.Out)), true
	case role == keeper.SnapshotEntry && len(args) == 3:
		return plainly(streams, daemon("kelp-snapshot", func(ctx context.Context) error {
			return cluster.SaveScheduled(ctx, state.Cluster{Home: state.Home(args[1]), Name: args[2]}, streams.Out)
		})), true
	default:
		return 0, false
	}
	return supervise.Fatal(streams.Err, err), true
}

// plainly ends a role whose parent shows its error as it is.
func plainly(streams Streams, err error) (code int) {
	if err == nil {
		return 0
	}
	printf(streams.Err, "%v\n", err)
	return 1
}

func daemon(name string, run func(context.Context) error) error {
	// Started as /proc/self/exe, it would be listed as "exe".
	_ = os.WriteFile("/proc/self/comm", []byte(name), 0)
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer stop()
	return run(ctx)
}
