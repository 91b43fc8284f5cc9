package cluster

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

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

// LoadImage loads an archive into the node and returns its images' names.
func LoadImage(ctx context.Context, c state.Cluster, archive io.Reader) ([]string, error) {
	var names []string
	err := ask(ctx, c, "image-load", archive, &names)
	for i, name := range names {
		names[i] = untrusted.Text(name)
	}
	return names, err
}

// Images lists the node's images.
func Images(ctx context.Context, c state.Cluster) ([]Image, error) {
	var images []Image
	err := ask(ctx, c, "image-list", nil, &images)
	clean := []Image{}
	for _, image := range images {
		clean = append(clean, Image{untrusted.Text(image.Name), untrusted.Text(image.Digest), image.Size})
	}
	return clean, err
}

// ask runs a command of kelp-kube in the node, and decodes its JSON answer.
func ask(ctx context.Context, c state.Cluster, command string, input io.Reader, answer any) error {
	var stdout boundedBuffer
	if err := runKube(ctx, c, command, input, &stdout); err != nil {
		return err
	}
	return json.Unmarshal(stdout.buf.Bytes(), answer)
}

// runKube runs a command of kelp-kube in the node, and fails with its last words.
func runKube(ctx context.Context, c state.Cluster, command string, input io.Reader, output io.Writer) error {
	var stderr boundedBuffer
	code, err := Exec(ctx, c, shell.Request{Args: []string{"kelp-kube", command}}, shell.Streams{Stdin: input, Stdout: output, Stderr: &stderr})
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
