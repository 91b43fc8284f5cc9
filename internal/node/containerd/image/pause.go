package image

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/json"
	"os"

	"github.com/containerd/platforms"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/containerd/hoststore"
)

// Pause is the name of the image that holds each pod's namespaces. No registry
// has it: the node makes it from the payload.
const Pause = "kelp.internal/pause:1"

// EnsurePause makes the pause image, unless the node has this version of it.
func EnsurePause(ctx context.Context, n *plan.Node) error {
	program, err := os.ReadFile(nodefs.Bin + "/pause")
	if err != nil {
		return err
	}
	user := "65534:65534"
	if min(n.UIDs, n.GIDs) <= 65534 {
		user = "0:0"
	}
	data, id, err := oneFileImage(Pause, user, file{"pause", program})
	if err != nil {
		return err
	}
	s, err := connect()
	if err != nil {
		return err
	}
	defer s.Close()
	if have, err := s.criID(ctx, Pause); err != nil || have == id.String() {
		return err
	}
	return s.withLease(ctx, func(ctx context.Context) error {
		// The node can always make it again, so a start need not wait for the host's store.
		found, err := readArchive(ctx, freshWrites{s.ContentStore(), hoststore.InNodeRef}, bytes.NewReader(data), "")
		if err == nil {
			err = s.unpack(ctx, found[0].Image, n.Snapshotter)
		}
		if err != nil {
			return err
		}
		return s.name(ctx, found[0])
	})
}

type file struct {
	name string
	data []byte
}

// oneFileImage returns a docker-archive, and the ID of its image. The same
// input gives the same bytes.
func oneFileImage(name, user string, program file) ([]byte, digest.Digest, error) {
	layer, err := tarOf(program)
	if err != nil {
		return nil, "", err
	}
	config, err := json.Marshal(ocispec.Image{
		Platform: platforms.DefaultSpec(),
		Config:   ocispec.ImageConfig{User: user, Entrypoint: []string{"/" + program.name}},
		RootFS:   ocispec.RootFS{Type: "layers", DiffIDs: []digest.Digest{digest.FromBytes(layer)}},
	})
	if err != nil {
		return nil, "", err
	}
	manifest, err := json.Marshal([]map[string]any{{"Config": "config.json", "RepoTags": []string{name}, "Layers": []string{"layer.tar"}}})
	if err != nil {
		return nil, "", err
	}
	data, err := tarOf(file{"layer.tar", layer}, file{"config.json", config}, file{"manifest.json", manifest})
	return data, digest.FromBytes(config), err
}

func tarOf(files ...file) ([]byte, error) {
	var buf bytes.Buffer
	w := tar.NewWriter(&buf)
	for _, f := range files {
		if err := w.WriteHeader(&tar.Header{Name: f.name, Mode: 0o755, Size: int64(len(f.data))}); err != nil {
			return nil, err
		}
		if _, err := w.Write(f.data); err != nil {
			return nil, err
		}
	}
	err := w.Close()
	return buf.Bytes(), err
}
