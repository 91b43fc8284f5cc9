package builder

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"strings"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	containerdns "github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/moby/buildkit/util/imageutil"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/registries"
	"kelp/internal/node/containerd/image"
	"kelp/internal/node/containerd/registry"
	"kelp/internal/node/settings"
)

// basesPath is the root of a registry that exists only in this process. BuildKit asks it
// first, and it answers with what a pod would get. BuildKit's own way to a registry
// knows neither loaded images, the cluster's logins nor the host's cache.
const basesPath = "/kelp-bases"

// bases is the transport for one registry's name.
type bases struct {
	node *plan.Node
	pods *client.Client
	name string
}

func newRegistryHosts(n *plan.Node) (docker.RegistryHosts, error) {
	pods, err := client.New(nodefs.ContainerdSocket, client.WithDefaultNamespace("k8s.io"))
	return func(name string) ([]docker.RegistryHost, error) {
		b := bases{n, pods, name}
		c, err := b.client()
		if err != nil {
			return nil, err
		}
		// The registry itself is for pushes, and for logins that only the client has.
		const read = docker.HostCapabilityResolve | docker.HostCapabilityPull
		endpoints := c.Endpoints(name, registries.Login{})
		itself := endpoints[len(endpoints)-1].Host(read | docker.HostCapabilityPush)
		return []docker.RegistryHost{{Client: &http.Client{Transport: b}, Scheme: "https", Host: name, Path: basesPath, Capabilities: read}, itself}, nil
	}, err
}

// client has the newest settings.
func (b bases) client() (*registry.Client, error) {
	now, err := settings.Load()
	if err != nil {
		return nil, err
	}
	return registry.NewClient(&now.Registries, b.node.Addresses)
}

func (b bases) RoundTrip(req *http.Request) (*http.Response, error) {
	c, err := b.client()
	if err != nil {
		return nil, err
	}
	asked, ok := strings.CutPrefix(req.URL.Path, basesPath+"/")
	if !ok {
		// BuildKit asks for the registry's tokens through its first host.
		return c.Endpoints(b.name, registries.Login{})[0].HTTP.Transport.RoundTrip(req)
	}
	// The request's own context is in the builder's namespace of containerd.
	ctx := containerdns.WithNamespace(req.Context(), "k8s.io")
	repository, kind, last := b.name+"/"+path.Dir(path.Dir(asked)), path.Base(path.Dir(asked)), path.Base(asked)
	ref, resolver := repository+"@"+last, c.Resolver(repository, registries.Login{})
	if !strings.Contains(last, ":") {
		ref = repository + ":" + last
	}
	part, body := ocispec.Descriptor{Digest: digest.Digest(last)}, io.ReadCloser(http.NoBody)
	if kind == "manifests" {
		if part, err = b.resolve(ctx, resolver, ref); err == nil && req.Method == http.MethodGet {
			body, err = b.manifest(ctx, resolver, ref, part)
		}
	} else if part.Size, body, err = b.stored(ctx, part.Digest); err != nil {
		body, part.Size, err = resolver.Blob(ctx, ref, part.Digest)
	}
	if err != nil {
		return nil, err
	}
	return &http.Response{StatusCode: http.StatusOK, Status: "200 OK", Request: req, Body: body, ContentLength: part.Size, Header: http.Header{
		"Content-Type": {part.MediaType}, "Content-Length": {strconv.FormatInt(part.Size, 10)}, "Docker-Content-Digest": {part.Digest.String()},
	}}, nil
}

// resolve prefers a loaded image, and takes the node's pulled one if the registry is out of reach.
func (b bases) resolve(ctx context.Context, resolver registry.Resolver, ref string) (ocispec.Descriptor, error) {
	if err := image.Await(ctx, ref); err != nil {
		return ocispec.Descriptor{}, err
	}
	loaded, err := image.FindLoaded(ctx, b.pods.ImageService(), ref)
	if err != nil {
		return ocispec.Descriptor{}, err
	} else if loaded != "" {
		img, err := b.pods.ImageService().Get(ctx, loaded)
		return img.Target, err
	}
	if manifest, ok := b.storedManifest(ctx, ref); ok {
		return manifest, nil
	}
	_, manifest, err := resolver.Resolve(ctx, ref)
	if _, unreachable := errors.AsType[*url.Error](err); unreachable {
		if img, err := b.pods.ImageService().Get(ctx, ref); err == nil {
			return img.Target, nil
		}
	}
	return manifest, err
}

// storedManifest describes the manifest of a reference with a digest, if the node has it.
func (b bases) storedManifest(ctx context.Context, ref string) (ocispec.Descriptor, bool) {
	_, d, _ := strings.Cut(ref, "@")
	size, body, err := b.stored(ctx, digest.Digest(d))
	if err != nil {
		return ocispec.Descriptor{}, false
	}
	defer body.Close()
	data, err := io.ReadAll(io.LimitReader(body, docker.MaxManifestSize))
	mediaType, typeErr := imageutil.DetectManifestBlobMediaType(data)
	return ocispec.Descriptor{MediaType: mediaType, Digest: digest.Digest(d), Size: size}, err == nil && typeErr == nil
}

func (b bases) manifest(ctx context.Context, resolver registry.Resolver, ref string, manifest ocispec.Descriptor) (io.ReadCloser, error) {
	if _, body, err := b.stored(ctx, manifest.Digest); err == nil {
		return body, nil
	}
	fetcher, err := resolver.Fetcher(ctx, ref)
	if err != nil {
		return nil, err
	}
	return fetcher.Fetch(ctx, manifest)
}

// stored reads a part of the pods' images.
func (b bases) stored(ctx context.Context, d digest.Digest) (int64, io.ReadCloser, error) {
	info, err := b.pods.ContentStore().Info(ctx, d)
	if err != nil {
		return 0, nil, err
	}
	body, err := content.BlobReadSeeker(ctx, b.pods.ContentStore(), ocispec.Descriptor{Digest: d, Size: info.Size})
	return info.Size, body, err
}
