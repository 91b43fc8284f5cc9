package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"kelp/internal/cluster"
	"kelp/internal/state"
)

func (a *app) image() *cobra.Command {
	cmd := &cobra.Command{Use: "image", Short: "Load and list the nodes' images"}
	cmd.AddCommand(a.imageLoad(), a.imageList())
	return cmd
}

func (a *app) imageLoad() *cobra.Command {
	var nodes []string
	cmd := &cobra.Command{
		Use:   "load FILE...|-",
		Short: "Load image archives into every node",
		Long: `Load docker-archive or OCI archives, plain or compressed with gzip, zstd, xz or
bzip2, and print the names of their images. - is standard input.

The images go to every node of the cluster; on a worker, to that node alone. A
node that is down or fails is named, the others are served, and the exit code is 1.

A pod uses a loaded image unless its pull policy is Always, as it is by default
for the tag latest.`,
		Example: "  kelp image load app.tar\n  podman save app:1 | kelp image load -",
		Args:    cobra.MinimumNArgs(1),
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, files []string) error {
			if err := cluster.CheckRunning(ctx, c); err != nil {
				return err
			}
			var errs []error
			for _, file := range files {
				reached, err := a.loadImage(ctx, c, nodes, file)
				// A node that is down must not keep the next file from the others.
				if errs = append(errs, err); !reached {
					break
				}
			}
			return errors.Join(errs...)
		}),
	}
	cmd.Flags().StringSliceVar(&nodes, "node", nil, "load into the node with this `name` only; may be repeated")
	return cmd
}

// loadImage reports whether the file reached any node.
func (a *app) loadImage(ctx context.Context, c state.Cluster, nodes []string, file string) (reached bool, _ error) {
	archive := a.In
	if file == "-" {
		file = "standard input"
		if _, ok := terminal(a.In); ok {
			return false, usagef("standard input is a terminal; pipe an archive in, or name a file")
		}
	} else {
		f, err := os.Open(file)
		if err != nil {
			return false, err
		}
		defer f.Close()
		archive = f
	}
	done := a.progress.Step("Loading " + file)
	load, err := cluster.LoadImage(ctx, c, nodes, archive)
	if err = cmp.Or(err, load.Err()); err != nil {
		err = fmt.Errorf("load %s: %w", file, err)
	}
	if load.Succeeded() == 0 {
		return false, err
	}
	done()
	for _, name := range load.Images() {
		printf(a.Out, "%s\n", name)
	}
	for _, note := range load.Notes() {
		a.progress.Note(note)
	}
	return true, err
}

func (a *app) imageList() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Aliases: []string{"ls"}, Short: "List a node's images", Args: cobra.NoArgs}
	format := addFormat(cmd)
	node := cmd.Flags().String("node", "", "list the images of the node with this `name` (default this node)")
	cmd.RunE = a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
		images, err := cluster.Images(ctx, c, *node)
		if err != nil {
			return err
		}
		return format.print(a.Out, images, func(w io.Writer) {
			printf(w, "NAME\tDIGEST\tSIZE\n")
			for _, image := range images {
				printf(w, "%s\t%.19s\t%.1f MB\n", image.Name, image.Digest, float64(image.Size)/1e6)
			}
		})
	})
	return cmd
}
