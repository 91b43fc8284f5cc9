package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"kelp/internal/host/cluster"
	"kelp/internal/host/state"
)

func (a *app) down() *cobra.Command {
	var now bool
	cmd := &cobra.Command{
		Use:   "down",
		Short: "Stop a cluster and keep its data",
		Long: `Stop a cluster and keep its data. Each pod gets its preStop hooks and its grace
period. An interrupted pod of a Job counts as failed, and the Job retries it after
kelp up. --now, or a second Ctrl-C, kills the pods that are left.`,
		Args: cobra.NoArgs,
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
			cutShort, stop := a.onSecondInterrupt(ctx)
			defer stop()
			if now {
				closed := make(chan struct{})
				close(closed)
				cutShort = closed
			}
			// One Ctrl-C goes on waiting. SIGTERM ends this command, and leaves the stop to the cluster.
			ctx, cancel := signal.NotifyContext(context.WithoutCancel(ctx), syscall.SIGTERM)
			defer cancel()
			wasStarting, err := cluster.CancelService(ctx, c, a.progress)
			if err != nil {
				return err
			}
			wasRunning, err := cluster.Down(ctx, c, cutShort, a.progress)
			if err == nil && (wasRunning || wasStarting) {
				a.progress.say(fmt.Sprintf("%s is stopped; %s brings it back.", title(c), cluster.Command(c, "up")))
			} else if err == nil {
				a.progress.say(fmt.Sprintf("%s was not running.", title(c)))
			}
			return err
		}),
	}
	cmd.Flags().BoolVar(&now, "now", false, "kill the pods at once, with no hooks and no grace period")
	return cmd
}

func (a *app) delete() *cobra.Command {
	var yes bool
	var node string
	cmd := &cobra.Command{
		Use:   "delete",
		Short: "Remove a cluster with its objects, images and volumes",
		Args:  cobra.NoArgs,
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
			if !a.named {
				c = cluster.DefaultToDelete(c)
			}
			c, err := cluster.ToDelete(c, node)
			if err != nil {
				return err
			}
			existed, was, workers := c.Exists(), title(c), cluster.WorkersToDelete(c)
			if (existed || len(workers) > 0) && !yes {
				question := "Delete " + subject(c) + " with all its objects, images and volumes"
				for _, worker := range workers {
					question += ", and its worker " + worker.Name
				}
				if err := a.confirm(ctx, question+"?", "delete the cluster with all its data", "nothing was deleted"); err != nil {
					return err
				}
			}
			if err := a.sendKubeconfig(c); err != nil {
				return err
			}
			err = cluster.Delete(ctx, c, a.progress)
			if err == nil && existed {
				a.progress.say(was + " is deleted.")
			} else if err == nil {
				a.progress.say(fmt.Sprintf("Cluster %q does not exist.", c.Name))
			}
			return err
		}),
	}
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask for confirmation")
	cmd.Flags().StringVar(&node, "node", "", "remove only the worker with this `name`, which must be in the same state folder")
	return cmd
}

// confirm asks whether to do the deed. declined is the error if the user does not want it.
func (a *app) confirm(ctx context.Context, question, deed, declined string) error {
	if !a.typed() {
		return usagef("there is no terminal to ask on; pass --yes to %s", deed)
	}
	printf(a.Err, "%s [y/N] ", question)
	line, _ := await(ctx, func() (string, error) { return bufio.NewReader(a.In).ReadString('\n') })
	if ctx.Err() != nil {
		printf(a.Err, "\n")
	} else if answer := strings.ToLower(strings.TrimSpace(line)); answer == "y" || answer == "yes" {
		return nil
	}
	return errors.New(declined)
}
