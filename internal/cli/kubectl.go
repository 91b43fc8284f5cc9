package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"kelp/internal/host/cluster"
	"kelp/internal/host/state"
)

func (a *app) kubectl() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "kubectl [--name NAME] ARGS...",
		Short: "Run the built-in kubectl on a cluster",
		// All but a leading --name is kubectl's.
		DisableFlagParsing: true,
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error { return a.runKubectl(cmd.Context(), a.takeName(args)) }
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, partial string) ([]string, cobra.ShellCompDirective) {
		// kubectl answers the shell itself, in the same protocol.
		_ = a.runKubectl(cmd.Context(), slices.Concat([]string{cobra.ShellCompRequestCmd}, a.takeName(args), []string{partial}))
		return nil, cobra.ShellCompDirectiveDefault
	}
	return cmd
}

func (a *app) takeName(args []string) []string {
	if len(args) > 1 && args[0] == "--name" {
		a.name, a.named, args = args[1], true, args[2:]
	} else if len(args) > 0 && strings.HasPrefix(args[0], "--name=") {
		a.name, a.named, args = strings.TrimPrefix(args[0], "--name="), true, args[1:]
	}
	if len(args) > 0 && args[0] == "--" {
		return args[1:]
	}
	return args
}

// offline are kubectl's commands and flags that make sense with no cluster.
var offline = []string{
	"help", "--help", "-h", "options", "config", "completion", "kustomize", "plugin",
	"--client", "--local", "--dry-run=client", "--kubeconfig", cobra.ShellCompRequestCmd,
}

func needsCluster(args []string) bool {
	return len(args) > 0 && !slices.ContainsFunc(args, func(arg string) bool {
		name, _, _ := strings.Cut(arg, "=")
		return slices.Contains(offline, arg) || slices.Contains(offline, name)
	})
}

// runKubectl replaces this process, and so returns only on failure.
func (a *app) runKubectl(ctx context.Context, args []string) error {
	c, err := a.cluster()
	if err != nil {
		return err
	}
	c = a.administered(c)
	kubeconfig := c.Kubeconfig()
	if needsCluster(args) && cluster.RunsElsewhere(c) && a.forRoot == nil {
		kubeconfig, err = cluster.WriteAdvertisedKubeconfig(c)
	} else if needsCluster(args) {
		err = cmp.Or(cluster.CheckAdmin(c), cluster.CheckRunning(ctx, c))
	}
	if err != nil {
		return err
	}
	if a.forRoot != nil {
		return a.sendKubeconfig(c) // Root runs kubectl itself, on its own files.
	}
	return a.execKubectl(ctx, c.Home, kubeconfig, args)
}

// administered is c, unless that is only this host's worker, and its cluster shares the state folder.
func (a *app) administered(c state.Cluster) state.Cluster {
	if !a.named {
		c, _ = cluster.HomeCluster(c)
	}
	return c
}

func (a *app) execKubectl(ctx context.Context, home state.Home, kubeconfig string, args []string) error {
	program, err := cluster.Program(ctx, home, "kelp-kube", a.progress) // It is kubectl when called by that name.
	if err != nil {
		return err
	}
	// By the environment, so that plugins get it too and --kubeconfig still wins.
	if err := os.Setenv("KUBECONFIG", kubeconfig); err != nil {
		return err
	}
	return fmt.Errorf("run kubectl: %w", syscall.Exec(program, append([]string{"kubectl"}, args...), os.Environ()))
}

func (a *app) kubeconfig() *cobra.Command {
	var advertised bool
	cmd := &cobra.Command{
		Use:   "kubeconfig",
		Short: "Print a kubeconfig with just this cluster",
		Long: `Print a kubeconfig with just this cluster. Its server is on loopback, or at the
advertised address if another host that shares the state folder runs the cluster.`,
		Example: "  kelp kubeconfig > dev.kubeconfig",
		Args:    cobra.NoArgs,
		RunE: a.onCluster(func(_ context.Context, c state.Cluster, _ []string) error {
			read := cluster.Kubeconfig
			if c = a.administered(c); advertised || cluster.RunsElsewhere(c) {
				read = cluster.AdvertisedKubeconfig
			}
			data, err := read(c)
			if err == nil {
				_, err = a.Out.Write(data)
			}
			return err
		}),
	}
	cmd.Flags().BoolVar(&advertised, "advertised", false, "name the advertised address, for use on other hosts")
	return cmd
}
