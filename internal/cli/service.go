package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"kelp/internal/host/cluster"
	"kelp/internal/host/state"
)

func (a *app) service() *cobra.Command {
	cmd := &cobra.Command{Use: "service", Short: "Keep a cluster running as a systemd user service"}
	cmd.AddCommand(a.serviceInstall(), a.serviceUninstall())
	return cmd
}

func (a *app) serviceInstall() *cobra.Command {
	var f upFlags
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Run a cluster as a systemd user service",
		Long: `Write the user unit kelp-NAME.service, enable it, and return once the cluster is
up in it. systemd restarts a cluster that fails. After loginctl enable-linger,
the cluster also outlives your logout and starts at boot.

The service runs this kelp file, with the settings of the cluster's last start.
A cluster that is running outside the service is restarted.`,
		Args: cobra.NoArgs,
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
			options, err := a.upOptions(ctx, c, f)
			if err == nil {
				err = cluster.InstallService(ctx, c, options.Kubeconfig, a.progress)
			}
			if err == nil {
				a.progress.say(fmt.Sprintf("Cluster %q runs as %s; its context is %s.", c.Name, cluster.ServiceName(c), c.Context()))
			}
			return err
		}),
	}
	cmd.Flags().StringVar(&f.kubeconfig, "kubeconfig", "", "add the context to this `file` (default $KUBECONFIG or ~/.kube/config)")
	return cmd
}

func (a *app) serviceUninstall() *cobra.Command {
	return &cobra.Command{
		Use:   "uninstall",
		Short: "Stop and remove a cluster's service, and keep its data",
		Args:  cobra.NoArgs,
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
			existed, err := cluster.UninstallService(ctx, c, a.progress)
			if err == nil && existed {
				a.progress.say(fmt.Sprintf("The service is removed; %s starts the cluster without it.", cluster.Command(c, "up")))
			} else if err == nil {
				a.progress.say(fmt.Sprintf("Cluster %q has no service.", c.Name))
			}
			return err
		}),
	}
}
