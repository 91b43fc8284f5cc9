package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"kelp/internal/cluster"
	"kelp/internal/state"
)

func (a *app) down() *cobra.Command {
	return &cobra.Command{
		Use:   "down",
		Short: "Stop a cluster and keep its data",
		Args:  cobra.NoArgs,
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
			wasStarting, err := cluster.CancelService(ctx, c, a.progress)
			if err != nil {
				return err
			}
			wasRunning, err := cluster.Down(ctx, c, a.progress)
			if err == nil && (wasRunning || wasStarting) {
				a.progress.say(fmt.Sprintf("%s is stopped; %s brings it back.", title(c), cluster.Command(c, "up")))
			} else if err == nil {
				a.progress.say(fmt.Sprintf("%s was not running.", title(c)))
			}
			return err
		}),
	}
}

func (a *app) delete() *cobra.Command {
	var yes bool
	cmd := &cobra.Command{
		Use:   "delete",
		Short: "Remove a cluster with its objects, images and volumes",
		Args:  cobra.NoArgs,
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
			existed, was := c.Exists(), title(c)
			if existed && !yes {
				if err := a.confirm(ctx, "Delete "+subject(c)+" with all its objects, images and volumes?"); err != nil {
					return err
				}
			}
			err := cluster.Delete(ctx, c, a.progress)
			if err == nil && existed {
				a.progress.say(was + " is deleted.")
			} else if err == nil {
				a.progress.say(fmt.Sprintf("Cluster %q does not exist.", c.Name))
			}
			return err
		}),
	}
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	return cmd
}

func (a *app) confirm(ctx context.Context, question string) error {
	if _, ok := terminal(a.In); !ok {
		return usagef("there is no terminal to ask on; pass --yes to delete the cluster with all its data")
	}
	printf(a.Err, "%s [y/N] ", question)
	line, _ := await(ctx, func() (string, error) { return bufio.NewReader(a.In).ReadString('\n') })
	if ctx.Err() != nil {
		printf(a.Err, "\n")
	} else if answer := strings.ToLower(strings.TrimSpace(line)); answer == "y" || answer == "yes" {
		return nil
	}
	return errors.New("nothing was deleted")
}
