package cli

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	"kelp/internal/host/cluster"
	"kelp/internal/host/state"
)

func (a *app) logs() *cobra.Command {
	var o cluster.LogOptions
	var bundle bool
	cmd := &cobra.Command{
		Use:   "logs [COMPONENT]",
		Short: "Print the logs of a cluster's components",
		Long: "Print the log of one component, or of all: " + strings.Join(cluster.Components, ", ") + `.
etcd, the API server, the controller manager and the scheduler write to
control-plane; the kubelet, kube-proxy and DNS write to node.

With --bundle, write an archive for a bug report into the current folder: the
logs, status and settings, the host's checks, and lists of pods and events, with
secrets taken out.`,
		Args:      cobra.MaximumNArgs(1),
		ValidArgs: cluster.Components,
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, args []string) error {
			if bundle && (len(args) > 0 || o.Follow || o.Tail >= 0) {
				return usagef("--bundle holds every log; leave out the component, --follow and --tail")
			} else if bundle {
				return a.writeBundle(ctx, c)
			}
			o.Components = cluster.Components
			if len(args) == 1 {
				name, err := cluster.FindLog(args[0])
				if err != nil {
					return usagef("%w\nFor a pod's log: %s", err, cluster.Command(c, "kubectl logs POD"))
				}
				o.Components = []string{name}
			}
			return cluster.Logs(ctx, c, o, a.Out)
		}),
	}
	cmd.Flags().BoolVarP(&o.Follow, "follow", "f", false, "keep printing new lines")
	cmd.Flags().BoolVar(&bundle, "bundle", false, "write an archive for a bug report, and print its name")
	cmd.Flags().IntVar(&o.Tail, "tail", -1, "print only the last `N` lines of each log")
	return cmd
}
