package cluster

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"kelp/internal/image/report"
	"kelp/internal/shell"
	"kelp/internal/state"
	"kelp/internal/supervise"
	"kelp/internal/untrusted"
)

// Image is an image in the node.
type Image struct {
	Name   string `json:"name"`
	Digest string `json:"digest"`
	Size   int64  `json:"size"`
}

// LoadImage loads an archive into the named nodes, or with no names into all.
func LoadImage(ctx context.Context, c state.Cluster, nodes []string, archive io.Reader) (report.Load, error) {
	var load report.Load
	err := ask(ctx, c, archive, &load, "image-load", nodes...)
	return load, err
}

// Images lists the images of the named node, or with no name those of c's own.
func Images(ctx context.Context, c state.Cluster, node string) ([]Image, error) {
	var images []Image
	var args []string
	if node != "" {
		args = append(args, node)
	}
	err := ask(ctx, c, nil, &images, "image-list", args...)
	clean := []Image{}
	for _, image := range images {
		clean = append(clean, Image{untrusted.Text(image.Name), untrusted.Text(image.Digest), image.Size})
	}
	return clean, err
}

// ask runs a command of kelp-kube in the node, and decodes its JSON answer.
func ask(ctx context.Context, c state.Cluster, input io.Reader, answer any, command string, args ...string) error {
	var stdout boundedBuffer
	if err := runKube(ctx, c, command, input, &stdout, args...); err != nil {
		return err
	}
	return json.Unmarshal(stdout.buf.Bytes(), answer)
}

// runKube runs a command of kelp-kube in the node, and fails with its last words.
func runKube(ctx context.Context, c state.Cluster, command string, input io.Reader, output io.Writer, args ...string) error {
	var stderr boundedBuffer
	code, err := Exec(ctx, c, shell.Request{Args: append([]string{"kelp-kube", command}, args...)}, shell.Streams{Stdin: input, Stdout: output, Stderr: &stderr})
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
		return 0, fmt.Errorf("the node's answer is larger than %d bytes", maxAnswer)
	}
	return b.buf.Write(p)
}
