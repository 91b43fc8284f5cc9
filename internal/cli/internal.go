package cli

import (
	"context"
	"io"
	"os"
	"os/signal"
	"syscall"

	"kelp/internal/cgroup"
	"kelp/internal/cluster"
	"kelp/internal/host"
	"kelp/internal/keeper"
	"kelp/internal/net/agent"
	"kelp/internal/net/mesh"
	"kelp/internal/supervise"
	"kelp/internal/userns"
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
	case role == cgroup.IdleEntry:
		_, err = io.Copy(io.Discard, streams.In)
	case role == agent.Word:
		err = daemon("kelp-agent", agent.Main)
	case role == mesh.Word:
		err = daemon("kelp-mesh", mesh.Main)
	case role == host.TrialEntry && len(args) == 2:
		err = host.RunTrials(context.Background(), args[1], streams.Out)
	case role == cluster.RemoveEntry && len(args) == 2:
		return plainly(streams, cluster.Remove(args[1])), true
	case role == cluster.ExtractEntry && len(args) == 3:
		return plainly(streams, cluster.Extract(streams.In, args[1], args[2])), true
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
