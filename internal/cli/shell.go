package cli

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"kelp/internal/contract/shell"
	"kelp/internal/host/cluster"
	"kelp/internal/host/state"
)

func (a *app) shell() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "shell [-- COMMAND...]",
		Short:   "Open a shell, or run a command, in the node",
		Long:    "Open a shell, or run a command, as the node's root. kelp exits with the command's code.",
		Example: "  kelp shell\n  kelp shell -- nft list ruleset",
		RunE:    a.onCluster(a.runShell),
	}
	cmd.Flags().SetInterspersed(false)
	return cmd
}

func (a *app) runShell(ctx context.Context, c state.Cluster, args []string) error {
	if len(args) == 0 {
		args = []string{"sh"}
	}
	req := shell.Request{Args: args}
	streams := shell.Streams{Stdin: a.In, Stdout: a.Out, Stderr: a.Err}
	if a.forRoot != nil && a.forRoot.Terminal != nil {
		req.Terminal, streams.Resized = a.forRoot.Terminal, a.forRoot.Resizes()
	} else if t, err := a.takeTerminal(ctx); err != nil {
		return err
	} else if t != nil {
		defer t.restore()
		req.Terminal, streams.Resized = &t.first, t.resizes
	}
	code, err := cluster.Exec(ctx, c, req, streams)
	if err != nil {
		return err
	}
	return exitCode(code)
}

// rawTerminal is the user's terminal while a shell has it.
type rawTerminal struct {
	first   shell.Terminal
	resizes <-chan shell.Terminal
	restore func()
}

// takeTerminal returns nil unless both input and output are a terminal.
func (a *app) takeTerminal(ctx context.Context) (*rawTerminal, error) {
	in, typed := terminal(a.In)
	out, shown := terminal(a.Out)
	if !typed || !shown {
		return nil, nil
	}
	before, err := term.MakeRaw(in)
	if err != nil {
		return nil, err
	}
	return &rawTerminal{describeTerminal(out), resizes(ctx, out), func() { _ = term.Restore(in, before) }}, nil
}

func describeTerminal(fd int) shell.Terminal {
	cols, rows, _ := term.GetSize(fd)
	return shell.Terminal{Name: os.Getenv("TERM"), Rows: uint16(rows), Cols: uint16(cols)}
}

func resizes(ctx context.Context, fd int) <-chan shell.Terminal {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGWINCH)
	sizes := make(chan shell.Terminal)
	go func() {
		defer signal.Stop(signals)
		for ctx.Err() == nil {
			select {
			case <-signals:
				select {
				case sizes <- describeTerminal(fd):
				case <-ctx.Done():
				}
			case <-ctx.Done():
			}
		}
	}()
	return sizes
}
