package cli

import (
	"context"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"kelp/internal/cluster"
	"kelp/internal/state"
)

func (a *app) image() *cobra.Command {
	cmd := &cobra.Command{Use: "image", Short: "Load and list the node's images"}
	cmd.AddCommand(a.imageLoad(), a.imageList())
	return cmd
}

func (a *app) imageLoad() *cobra.Command {
	return &cobra.Command{
		Use:   "load FILE...|-",
		Short: "Load image archives into the node",
		Long: `Load docker-archive or OCI archives, plain or compressed with gzip, zstd, xz or
bzip2, and print the names of their images. - is standard input.

A pod uses a loaded image unless its pull policy is Always, as it is by default
for the tag latest.`,
		Example: "  kelp image load app.tar\n  podman save app:1 | kelp image load -",
		Args:    cobra.MinimumNArgs(1),
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, files []string) error {
			if err := cluster.CheckRunning(ctx, c); err != nil {
				return err
			}
			for _, file := range files {
				if err := a.loadImage(ctx, c, file); err != nil {
					return err
				}
			}
			return nil
		}),
	}
}

func (a *app) loadImage(ctx context.Context, c state.Cluster, file string) error {
	archive := a.In
	if file == "-" {
		file = "standard input"
		if _, ok := terminal(a.In); ok {
			return usagef("standard input is a terminal; pipe an archive in, or name a file")
		}
	} else {
		f, err := os.Open(file)
		if err != nil {
			return err
		}
		defer f.Close()
		archive = f
	}
	done := a.progress.Step("Loading " + file)
	names, err := cluster.LoadImage(ctx, c, archive)
	if err != nil {
		return fmt.Errorf("load %s: %w", file, err)
	}
	done()
	for _, name := range names {
		printf(a.Out, "%s\n", name)
	}
	return nil
}

func (a *app) imageList() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Aliases: []string{"ls"}, Short: "List the node's images", Args: cobra.NoArgs}
	format := addFormat(cmd)
	cmd.RunE = a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
		images, err := cluster.Images(ctx, c)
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
