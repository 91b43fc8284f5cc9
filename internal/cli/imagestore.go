package cli

import (
	"cmp"
	"context"
	"io"

	"github.com/distribution/reference"
	"github.com/spf13/cobra"

	"kelp/internal/host/cluster"
	"kelp/internal/host/state"
)

// imageNames accepts one or more of them as a command's arguments.
func imageNames(cmd *cobra.Command, names []string) error {
	for _, name := range names {
		if _, err := reference.ParseDockerRef(name); err != nil {
			return usagef("%q is no image's name: %w", name, err)
		}
	}
	return cobra.MinimumNArgs(1)(cmd, names)
}

func (a *app) imagePull() *cobra.Command {
	var nodes []string
	cmd := &cobra.Command{
		Use:   "pull NAME...",
		Short: "Pull images on every node",
		Long: `Pull images on every node before a pod needs them, and print their names. The
pull uses the cluster's mirrors, proxy and logins. Any pod can then use the images.`,
		Example: "  kelp image pull postgres:17",
		Args:    imageNames,
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, names []string) error {
			done := a.progress.Step("Pulling")
			pulled, err := cluster.PullImages(ctx, c, nodes, names)
			if err = cmp.Or(err, pulled.Err()); err == nil {
				done()
			}
			a.printImages(pulled)
			return err
		}),
	}
	cmd.Flags().StringSliceVar(&nodes, "node", nil, "pull on the node with this `name` only; may be repeated")
	return cmd
}

func (a *app) imageSave() *cobra.Command {
	var file string
	cmd := &cobra.Command{
		Use:   "save NAME...",
		Short: "Write images of this node to an archive",
		Long: `Write images of this node, for its platform, to one archive. kelp image load,
docker load, podman load and skopeo all read it.`,
		Example: "  kelp image save -o app.tar app:1\n  kelp image save app:1 | kelp --name other image load -",
		Args:    imageNames,
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, names []string) error {
			save := func(w io.Writer) error { return cluster.SaveImages(ctx, c, names, w) }
			if file == "" {
				return save(a.Out)
			} else if a.forRoot == nil {
				if err := cluster.CheckDestination(c.Home, file); err != nil {
					return err
				}
			}
			return a.store(file)(save)
		}),
		PreRunE: func(*cobra.Command, []string) error {
			if _, isTerminal := terminal(a.Out); isTerminal && file == "" {
				return usagef("standard output is a terminal; redirect it, or give -o FILE")
			}
			return nil
		},
	}
	cmd.Flags().StringVarP(&file, "output", "o", "", "write to this `file` (default standard output)")
	return cmd
}

func (a *app) imagePrune() *cobra.Command {
	var all bool
	cmd := &cobra.Command{
		Use:   "prune",
		Short: "Free the space of what can be pulled or built again",
		Long: `Remove the pulled images that no pod uses from every node, and print their names.
Also remove the build cache, what has no tag in the cluster's registry, and the
layers that this host keeps for later pulls. That last part needs no cluster.

Loaded and built images stay, unless you give --all.`,
		Args: cobra.NoArgs,
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
			pruned, err := cluster.PruneImages(ctx, c, all, a.progress)
			a.printImages(pruned)
			return cmp.Or(err, pruned.Err())
		}),
	}
	cmd.Flags().BoolVarP(&all, "all", "a", false, "also remove the loaded and built images that no pod uses")
	return cmd
}
