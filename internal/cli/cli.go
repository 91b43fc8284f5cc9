// Package cli is kelp's command line. Progress goes to stderr and data to
// stdout. The exit code is 0, 1 for a failure, or 2 for wrong usage.
package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"kelp/internal/host/asroot"
	"kelp/internal/host/cluster"
	"kelp/internal/host/probe"
	"kelp/internal/host/state"
	"kelp/internal/sys/version"
)

// Streams are a command's standard streams.
type Streams struct {
	In       io.Reader
	Out, Err io.Writer
}

// app is what the commands share.
type app struct {
	Streams
	progress *progress
	name     string
	// named is set if the user gave that name.
	named bool
	// understood is set once the command line has been accepted.
	understood bool
	// args are the whole command line.
	args []string
	// starting has the flags of each command that starts a node.
	starting map[*cobra.Command]*upFlags
	// isRoot is set for the host's root, and forRoot in the process that runs root's command.
	isRoot  bool
	forRoot *asroot.Handover
}

// usageError is a fault in the command line that shows only as a command runs.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// exitCode ends kelp with this code and no further message.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprintf("exit status %d", int(c)) }

// Run runs one command line and returns its exit code.
func Run(args []string, streams Streams) int {
	if code, ok := runInternal(args, streams); ok {
		return code
	}
	a := &app{Streams: streams, progress: newProgress(streams.Err), isRoot: probe.IsRealRoot()}
	if len(args) > 0 && args[0] == asroot.Entry {
		var err error
		if a.forRoot, err = asroot.Receive(); err != nil {
			return plainly(streams, err)
		}
		args = args[1:]
	}
	return a.run(args)
}

func (a *app) run(args []string) int {
	ctx, stop := interruptible()
	defer stop()
	a.args = args
	root := a.command()
	root.SetArgs(args)
	cmd, err := root.ExecuteContextC(ctx)
	a.progress.close()

	if code, ok := errors.AsType[exitCode](err); ok || err == nil {
		return int(code)
	}
	printf(a.Err, "kelp: %v\n", err)
	if _, ok := errors.AsType[usageError](err); ok || !a.understood {
		printf(a.Err, "For usage: %s --help\n", cmd.CommandPath())
		return 2
	}
	return 1
}

// interruptible returns a context that ends at the first Ctrl-C. A second one
// ends the process.
func interruptible() (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) { // As under nohup.
		signal.Notify(signals, syscall.SIGHUP)
	}
	go func() {
		select {
		case <-signals:
			cancel(errors.New("interrupted"))
		case <-ctx.Done():
		}
		signal.Stop(signals)
	}()
	return ctx, func() { cancel(nil) }
}

func (a *app) command() *cobra.Command {
	a.starting = map[*cobra.Command]*upFlags{}
	root := &cobra.Command{
		Use:   "kelp",
		Short: "Rootless Kubernetes in one file",
		Long: `kelp runs upstream Kubernetes as an ordinary user, with every component in a
user namespace. Start with: kelp up

State is kept in $KELP_HOME, by default $XDG_DATA_HOME/kelp or ~/.local/share/kelp.`,
		Version:       version.Kelp,
		SilenceErrors: true,
		SilenceUsage:  true,
		PersistentPreRun: func(cmd *cobra.Command, _ []string) {
			a.understood, a.named = true, cmd.Flags().Changed("name") || os.Getenv(cluster.NameVariable) != ""
			if a.isRoot {
				a.leaveRoot(cmd)
			}
			refuseWhileConnected(cmd)
		},
	}
	root.SetIn(a.In)
	root.SetOut(a.Out)
	root.SetErr(a.Err)
	root.PersistentFlags().StringVar(&a.name, "name", cmp.Or(os.Getenv(cluster.NameVariable), cluster.DefaultName), "the cluster to act on; also $KELP_CLUSTER")
	_ = root.RegisterFlagCompletionFunc("name", a.completeNames)
	root.AddCommand(
		a.up(), a.join(), a.token(), a.login(), a.down(), a.delete(), a.list(), a.status(), a.logs(), a.doctor(),
		a.kubectl(), a.kubeconfig(), a.shell(), a.connect(), a.proxy(), a.attach(), a.image(), a.build(), a.builder(), a.snapshot(), a.rotate(), a.service(), a.version(),
	)
	root.InitDefaultCompletionCmd()
	guide(root)
	for _, cmd := range root.Commands() {
		if cmd.HasSubCommands() && !cmd.Runnable() {
			// Cobra would answer a wrong subcommand with help and success.
			cmd.Args = cobra.NoArgs
			cmd.RunE = func(cmd *cobra.Command, _ []string) error { return usagef("%s needs a subcommand", cmd.CommandPath()) }
		}
	}
	return root
}

func (a *app) completeNames(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
	var names []string
	if home, err := a.findHome(); err == nil {
		clusters, _ := home.Clusters()
		for _, c := range clusters {
			names = append(names, c.Name)
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

// onCluster makes the body of a command that acts on the chosen cluster.
func (a *app) onCluster(run func(ctx context.Context, c state.Cluster, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		c, err := a.cluster()
		if err != nil {
			return err
		}
		return run(cmd.Context(), c, args)
	}
}

func (a *app) cluster() (state.Cluster, error) {
	home, err := a.findHome()
	if err != nil {
		return state.Cluster{}, err
	}
	if !a.named && a.name == cluster.DefaultName {
		return cluster.Default(home), nil
	}
	c, err := home.Cluster(a.name)
	if err != nil && a.name == os.Getenv(cluster.NameVariable) && a.name != "" {
		return c, usagef("KELP_CLUSTER: %w", err)
	} else if err != nil {
		return c, usagef("--name: %w", err)
	}
	return c, nil
}
