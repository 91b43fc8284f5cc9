package registry

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"kelp/internal/contract/registries"
	"kelp/internal/node/containerd/hoststore"
)

// Resolver finds a repository's images at its Endpoints. Manifests always come from
// there, so the registry decides who may pull. Other blobs come from the host's cache
// if a node has pulled them with the same logins.
type Resolver struct {
	remotes.Resolver
	cache hoststore.Client
	key   string
}

// Resolver returns the resolver for a repository, such as docker.io/library/nginx.
func (c *Client) Resolver(repository string, pod registries.Login) Resolver {
	var hosts []docker.RegistryHost
	logins := sha256.New()
	for _, e := range c.Endpoints(repository, pod) {
		host := e.Host(docker.HostCapabilityResolve | docker.HostCapabilityPull)
		host.Authorizer = docker.NewDockerAuthorizer(docker.WithAuthClient(e.HTTP), docker.WithAuthCreds(func(host string) (string, string, error) {
			if host != e.URL.Host {
				return "", "", nil // A redirect leads elsewhere.
			}
			return e.Login.Username, e.Login.Secret, nil
		}))
		if hosts = append(hosts, host); e.Login != (registries.Login{}) {
			_, _ = fmt.Fprintf(logins, "%q %q %q\n", e.URL.Host, e.Login.Username, e.Login.Secret) // A hash takes all.
		}
	}
	return Resolver{
		Resolver: docker.NewResolver(docker.ResolverOptions{Hosts: func(string) ([]docker.RegistryHost, error) { return hosts, nil }}),
		cache:    c.cache, key: fmt.Sprintf("%x", logins.Sum(nil)),
	}
}

// Host describes the endpoint to containerd's libraries, without its login.
func (e Endpoint) Host(capabilities docker.HostCapabilities) docker.RegistryHost {
	return docker.RegistryHost{Client: e.HTTP, Scheme: e.URL.Scheme, Host: e.URL.Host, Path: e.URL.Path, Capabilities: capabilities}
}

// Fetcher reads the parts of the image ref.
func (r Resolver) Fetcher(ctx context.Context, ref string) (remotes.Fetcher, error) {
	fetcher, err := r.Resolver.Fetcher(ctx, ref)
	return remotes.FetcherFunc(func(ctx context.Context, part ocispec.Descriptor) (io.ReadCloser, error) {
		// A part with URLs comes from a server that the logins say nothing of.
		if images.IsManifestType(part.MediaType) || images.IsIndexType(part.MediaType) || len(part.URLs) > 0 {
			return fetcher.Fetch(ctx, part)
		}
		body, _, err := r.cache.Pull(ctx, part.Digest, r.key, func() (io.ReadCloser, int64, error) {
			body, err := fetcher.Fetch(ctx, part)
			return body, part.Size, err
		})
		return body, err
	}), err
}

// Blob reads a layer or a config of the image ref, and returns its size.
func (r Resolver) Blob(ctx context.Context, ref string, d digest.Digest) (io.ReadCloser, int64, error) {
	return r.cache.Pull(ctx, d, r.key, func() (io.ReadCloser, int64, error) {
		fetcher, err := r.Resolver.Fetcher(ctx, ref)
		if err != nil {
			return nil, 0, err
		}
		body, blob, err := fetcher.(remotes.FetcherByDigest).FetchByDigest(ctx, d)
		return body, blob.Size, err
	})
}
