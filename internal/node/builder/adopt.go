package builder

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/errdefs"
	"github.com/containerd/platforms"
	"github.com/distribution/reference"
	control "github.com/moby/buildkit/api/services/control"
	"github.com/moby/buildkit/exporter/containerimage/exptypes"
	"google.golang.org/grpc"

	"kelp/internal/contract/build"
	"kelp/internal/contract/imagereport"
	"kelp/internal/contract/nodefs"
	"kelp/internal/node/builder/buildcache"
	"kelp/internal/sys/supervise"
)

// adopter makes each image that a build has named a loaded image of every node, before
// the client learns that the build has ended.
type adopter struct {
	images  images.Store
	content content.Provider
	mu      sync.Mutex
}

func (a *adopter) intercept(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	answer, err := next(ctx, req)
	solved, ok := answer.(*control.SolveResponse)
	if err != nil || !ok || solved.ExporterResponse[exptypes.ExporterImageNameKey] == "" {
		return answer, err
	}
	report, err := a.adopt(ctx, strings.Split(solved.ExporterResponse[exptypes.ExporterImageNameKey], ","))
	if err != nil {
		return nil, fmt.Errorf("load the image: %w", err)
	}
	solved.ExporterResponse[build.ReportKey] = string(report)
	return solved, nil
}

func (a *adopter) adopt(ctx context.Context, names []string) (report []byte, _ error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	var built []images.Image
	for _, name := range names {
		img, err := a.images.Get(ctx, name)
		if errdefs.IsNotFound(err) {
			continue // The name is only that in an archive.
		} else if err != nil {
			return nil, err
		}
		// Another build may give the name to its image meanwhile. What stays goes with the cache.
		defer func() { _ = a.images.Delete(context.WithoutCancel(ctx), name, images.DeleteTarget(&img.Target)) }()
		ref, err := reference.ParseDockerRef(name)
		if err != nil {
			return nil, err
		}
		// An image for other machines is only pushed or exported.
		if all, err := images.Platforms(ctx, a.content, img.Target); err != nil {
			return nil, err
		} else if slices.ContainsFunc(all, platforms.Default().Match) {
			built = append(built, images.Image{Name: ref.String(), Target: img.Target})
		}
	}
	if len(built) == 0 {
		return nil, nil
	}
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, nodefs.Bin+"/kelp-kube", buildcache.AdoptCommand)
	cmd.Stdin, cmd.Stderr = buildcache.BuiltFormat.Input(built), &stderr
	report, err := cmd.Output()
	if _, fatal, ok := strings.Cut(stderr.String(), supervise.FatalPrefix); ok {
		return nil, errors.New(strings.TrimSpace(fatal))
	} else if err != nil {
		return nil, err
	}
	loaded, err := imagereport.LoadFormat.Read(bytes.NewReader(report))
	return report, errors.Join(err, loaded.Err())
}
