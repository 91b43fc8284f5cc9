package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"kelp/internal/host/cluster"
	"kelp/internal/host/state"
)

const rotationEffects = `- Each node in turn restarts Kubernetes' components. With one control-plane node,
  the API is away three times for some seconds.
- Containers that have a service account's token are restarted, one node at a time.
  Those that run to completion, as in a Job, get new tokens and keep running.
- Secrets are encrypted anew, and token Secrets get new tokens.
- Your kubeconfig on each control-plane host is updated. Copies of it stop working.
- All logins and join tokens end, as do all other tokens and certificates that the
  cluster has issued. kelp login create and kelp token create make new ones.`

func (a *app) rotate() *cobra.Command {
	var yes bool
	cmd := &cobra.Command{
		Use:   "rotate",
		Short: "Replace a cluster's keys and certificate authorities",
		Long: `Replace the encryption key, the service-account key and the certificate
authorities on all nodes. Run it on any control-plane host, with every node up.
If it is interrupted, the cluster goes on working, and the next run finishes it.

` + rotationEffects,
		Args: cobra.NoArgs,
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
			r, err := cluster.PlanRotation(ctx, c)
			if err != nil {
				return err
			}
			if !yes {
				what, question := "replaces the keys and authorities", "Replace the keys?"
				if r.HasBegun() {
					what, question = "finishes an interrupted rotation of the keys", "Finish the rotation?"
				}
				printf(a.Err, "This %s on these nodes: %s.\n%s\n", what, strings.Join(r.Nodes(), ", "), rotationEffects)
				if err := a.confirm(ctx, question, "replace the keys", "nothing was changed"); err != nil {
					return err
				}
			} else if r.HasBegun() {
				a.progress.say("Finishing an interrupted rotation.")
			}
			// Root's copy must follow a rotation that got halfway, too.
			if err := errors.Join(r.Run(ctx, a.progress), a.sendKubeconfig(c)); err != nil {
				return err
			}
			a.progress.say(fmt.Sprintf("The cluster has new keys. Earlier kubeconfigs, logins and tokens no longer work.\nEarlier snapshots hold the old keys, so save a new one: %s", cluster.Command(c, "snapshot save FILE")))
			return nil
		}),
	}
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask for confirmation")
	return cmd
}
