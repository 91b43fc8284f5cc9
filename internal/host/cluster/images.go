package cluster

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/distribution/reference"

	"kelp/internal/contract/imagereport"
	"kelp/internal/contract/shell"
	"kelp/internal/host/state"
	"kelp/internal/sys/supervise"
	"kelp/internal/sys/untrusted"
	"kelp/internal/sys/wire"
)

// LoadImage loads an archive into the named nodes, or with no names into all.
// If tag is set, the archive's one image gets that name.
func LoadImage(ctx context.Context, c state.Cluster, nodes []string, archive io.Reader, tag string) (imagereport.Load, error) {
	if tag != "" {
		nodes = append([]string{imagereport.TagFlag + tag}, nodes...)
	}
	return ask(ctx, c, archive, imagereport.LoadFormat, "image-load", nodes...)
}

// RemoveImages removes images from the named nodes, or with no names from all.
func RemoveImages(ctx context.Context, c state.Cluster, nodes, images []string) (imagereport.Removal, error) {
	removal, err := ask(ctx, c, imagereport.NamesFormat.Input(images), imagereport.RemovalFormat, "image-rm", nodes...)
	record, _ := c.Load()
	if err != nil || len(nodes) > 0 || record == nil || record.Config.Registry.Port == 0 || len(removal.Outcome.Nodes) == 0 {
		return removal, err
	}
	for _, image := range images {
		// The names are the user's own, and not the node's answer.
		ref, _ := reference.ParseDockerRef(image)
		if name, ok := strings.CutPrefix(fmt.Sprint(ref), record.Config.Registry.Host()+"/"); ok {
			if found, err := c.Registry().Remove(ctx, name); err != nil {
				return removal, err
			} else if first := &removal.Outcome.Nodes[0].Loaded; found {
				first.Images = append(first.Images, ref.String())
			}
		}
	}
	return removal, nil
}

// PullImages pulls images on the named nodes, or with no names on all.
func PullImages(ctx context.Context, c state.Cluster, nodes, images []string) (imagereport.Load, error) {
	return ask(ctx, c, imagereport.NamesFormat.Input(images), imagereport.LoadFormat, "image-pull", nodes...)
}

// SaveImages writes an archive of images of c's own node.
func SaveImages(ctx context.Context, c state.Cluster, images []string, archive io.Writer) error {
	return runKube(ctx, c, "image-save", nil, archive, images...)
}

// PruneImages removes what can be pulled or built again, or with all also the loaded
// images that no pod uses.
func PruneImages(ctx context.Context, c state.Cluster, all bool, p Progress) (pruned imagereport.Load, _ error) {
	var args []string
	if all {
		args = append(args, imagereport.AllFlag)
	}
	var err error
	if stopped := CheckRunning(ctx, c); stopped == nil {
		pruned, err = ask(ctx, c, nil, imagereport.LoadFormat, "image-prune", args...)
	} else if c.Exists() {
		p.Note(fmt.Sprintf("the nodes' images and the build cache stay: %v", stopped))
	}
	return pruned, errors.Join(err, c.Registry().Prune(ctx), c.Home.ImageStore().Prune())
}

// Images lists the images of the named node, or with no name those of c's own.
func Images(ctx context.Context, c state.Cluster, node string) ([]imagereport.Image, error) {
	var args []string
	if node != "" {
		args = append(args, node)
	}
	images, err := ask(ctx, c, nil, imagereport.ListFormat, "image-list", args...)
	clean := []imagereport.Image{}
	for _, image := range images {
		clean = append(clean, imagereport.Image{Name: untrusted.Text(image.Name), Digest: untrusted.Text(image.Digest), Size: image.Size})
	}
	return clean, err
}

// ask runs a command of kelp-kube in the node, and reads its answer.
func ask[T any](ctx context.Context, c state.Cluster, input io.Reader, format wire.Format[T], command string, args ...string) (answer T, _ error) {
	var stdout boundedBuffer
	if err := runKube(ctx, c, command, input, &stdout, args...); err != nil {
		return answer, err
	}
	return format.Read(&stdout.buf)
}

// runKube runs a command of kelp-kube in the node, and fails with its last words.
func runKube(ctx context.Context, c state.Cluster, command string, input io.Reader, output io.Writer, args ...string) error {
	err := runInNode(ctx, c, append([]string{"kelp-kube", command}, args...), input, output)
	if err != nil && err.Error() == fmt.Sprintf("unknown command %q", command) {
		return fmt.Errorf("the running cluster is from an older kelp and cannot do this; run %s and %s", Command(c, "down"), Command(c, "up"))
	}
	return err
}

func runInNode(ctx context.Context, c state.Cluster, args []string, input io.Reader, output io.Writer) error {
	var stderr boundedBuffer
	code, err := Exec(ctx, c, shell.Request{Args: args}, shell.Streams{Stdin: input, Stdout: output, Stderr: &stderr})
	if err != nil || code == 0 {
		return err
	}
	message := strings.TrimSpace(untrusted.Text(stderr.buf.String()))
	if _, fatal, ok := strings.Cut(message, supervise.FatalPrefix); ok {
		return errors.New(fatal)
	}
	return fmt.Errorf("the node's command ended with status %d: %s", code, message)
}

const maxAnswer = 16 << 20

type boundedBuffer struct{ buf bytes.Buffer }

func (b *boundedBuffer) Write(p []byte) (int, error) {
	if b.buf.Len()+len(p) > maxAnswer {
		return 0, fmt.Errorf("%w: the limit of the node's answer is %d bytes", wire.ErrTooLarge, maxAnswer)
	}
	return b.buf.Write(p)
}
