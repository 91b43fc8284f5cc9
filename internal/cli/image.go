package cli

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/distribution/reference"
	"github.com/spf13/cobra"

	"kelp/internal/contract/imagereport"
	"kelp/internal/host/cluster"
	"kelp/internal/host/rootimage"
	"kelp/internal/host/state"
	"kelp/internal/sys/untrusted"
)

func (a *app) image() *cobra.Command {
	cmd := &cobra.Command{Use: "image", Short: "Load, pull, list, save and remove the nodes' images"}
	cmd.AddCommand(a.imageLoad(), a.imagePull(), a.imageList(), a.imageSave(), a.imageRemove(), a.imagePrune())
	return cmd
}

func (a *app) imageLoad() *cobra.Command {
	var nodes []string
	var tag string
	cmd := &cobra.Command{
		Use:   "load FILE...|-",
		Short: "Load image archives, SIFs or root folders into every node",
		Long: `Load docker-archive or OCI archives, plain or compressed with gzip, zstd, xz or
bzip2, and print the names of their images. FILE may also be a folder with an OCI
layout, and - is standard input.

FILE may also be an Apptainer SIF, a folder with a root file system, or a tar of
one. Its image is called localhost/FILE:latest, less the file's extension, and has
the environment and the runscript that Apptainer would use.

Every node of the cluster gets the images, and so does one that joins later or
comes back. If a node or a file fails, the others are still loaded, and the exit
code is 1. On a worker's host, only that worker gets the images.

A pod that names a loaded image gets that image, whatever its pull policy, until
kelp image rm removes it. kelp refuses a load that would fill the disk enough to
evict pods.`,
		Example: "  kelp image load app.tar\n  podman save app:1 | kelp image load -\n  kelp image load --tag app:2 ./oci-layout\n  kelp image load solver.sif",
		Args:    cobra.MinimumNArgs(1),
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, files []string) error {
			if tag != "" && len(files) > 1 {
				return usagef("--tag names one image, so give one file")
			} else if _, err := reference.ParseDockerRef(tag); err != nil && tag != "" {
				return usagef("--tag: %q is no image's name: %w", tag, err)
			}
			if err := cluster.CheckRunning(ctx, c); err != nil {
				return err
			}
			var errs []error
			for i := 0; i < len(files) && ctx.Err() == nil; i++ {
				errs = append(errs, a.loadImage(ctx, c, nodes, files[i], tag))
			}
			return cmp.Or(errors.Join(errs...), context.Cause(ctx))
		}),
	}
	cmd.Flags().StringSliceVar(&nodes, "node", nil, "load into the node with this `name` only; may be repeated")
	cmd.Flags().StringVarP(&tag, "tag", "t", "", "give the archive's one image this `name` instead of its own")
	return cmd
}

// openArchive opens a file, or packs a folder that holds an OCI layout or a root file system.
func (a *app) openArchive(path string) (io.ReadCloser, error) {
	if f := a.forRoot.Open(path); f != nil {
		return f, nil
	}
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return os.Open(path)
	}
	r, w := io.Pipe()
	switch _, err := os.Stat(filepath.Join(path, "oci-layout")); {
	case err == nil:
		go func() {
			archive := tar.NewWriter(w)
			w.CloseWithError(cmp.Or(archive.AddFS(os.DirFS(path)), archive.Close()))
		}()
	case rootimage.IsRoot(path):
		go func() { w.CloseWithError(rootimage.Pack(w, path)) }()
	default:
		return nil, fmt.Errorf("%s is a folder, and holds no OCI layout, nor a root file system with a bin, etc or usr: %w", path, err)
	}
	return r, nil
}

// asImageArchive converts r if it has a root file system, and then also names the image.
func (a *app) asImageArchive(ctx context.Context, c state.Cluster, r io.Reader, file, tag string) (_ io.Reader, name string, _ error) {
	var root *rootimage.Root
	r, err := await(ctx, func() (whole io.Reader, _ error) {
		root, whole = rootimage.Detect(r)
		return whole, nil
	})
	if err != nil || root == nil {
		return r, tag, err
	}
	if path, _ := filepath.Abs(file); tag == "" && file != standardInput {
		tag = rootimage.Name(path)
	}
	if tag == "" {
		return nil, "", errors.New("it is a root file system, which has no name; give it one with --tag NAME:TAG")
	}
	done := a.progress.Step("Making an image of " + file)
	var notes []string
	r, err = await(ctx, func() (archive io.Reader, err error) {
		archive, notes, err = root.Convert(ctx, string(c.Node()))
		return archive, err
	})
	if err != nil {
		return nil, "", err
	}
	done()
	for _, note := range notes {
		a.progress.Note(untrusted.Text(note))
	}
	return r, tag, nil
}

const standardInput = "standard input"

func (a *app) loadImage(ctx context.Context, c state.Cluster, nodes []string, file, tag string) error {
	archive := a.In
	if file == "-" {
		file = standardInput
		if a.typed() {
			return usagef("standard input is a terminal; pipe an archive in, or name a file")
		}
	} else {
		f, err := a.openArchive(file)
		if err != nil {
			return err
		}
		defer f.Close()
		archive = f
	}
	size := sizeOf(archive)
	archive, tag, err := a.asImageArchive(ctx, c, archive, file, tag)
	if err != nil {
		return fmt.Errorf("load %s: %w", file, err)
	}
	if converted, ok := archive.(io.Closer); ok {
		defer converted.Close()
		size = 0
	}
	step, metered := "Loading "+file, &meter{Reader: archive, size: size}
	done := a.progress.Step(step)
	stop := a.progress.Detail(step, metered.String)
	load, err := cluster.LoadImage(ctx, c, nodes, metered, tag)
	stop()
	if err = cmp.Or(err, load.Err()); err != nil {
		err = fmt.Errorf("load %s: %w", file, err)
	}
	if load.Succeeded() == 0 {
		return err
	}
	done()
	a.printImages(load)
	return err
}

// printImages prints the names that a command has acted on, and its notes.
func (a *app) printImages(report imagereport.Load) {
	for _, name := range report.Images() {
		printf(a.Out, "%s\n", name)
	}
	for _, note := range report.Notes() {
		a.progress.Note(note)
	}
}

func (a *app) imageRemove() *cobra.Command {
	var nodes []string
	cmd := &cobra.Command{
		Use:     "rm NAME...",
		Aliases: []string{"remove"},
		Short:   "Remove images from every node",
		Long: `Remove loaded or pulled images from every node of the cluster, and print their
names. An image in the cluster's registry is removed there too. On a worker's
host, the command acts only on that worker.

A running container keeps running, and its image's disk space stays in use. Before
the container can restart, the image must be loaded or pulled again.`,
		Example: "  kelp image rm localhost/app:1",
		Args:    cobra.MinimumNArgs(1),
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, names []string) error {
			removal, err := cluster.RemoveImages(ctx, c, nodes, names)
			if err != nil {
				return err
			}
			a.printImages(removal.Outcome)
			return removal.Err()
		}),
	}
	cmd.Flags().StringSliceVar(&nodes, "node", nil, "remove from the node with this `name` only; may be repeated")
	return cmd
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
