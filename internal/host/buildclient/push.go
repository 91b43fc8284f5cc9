package buildclient

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"

	"github.com/distribution/reference"
	"oras.land/oras-go/v2"
	"oras.land/oras-go/v2/content/oci"
	"oras.land/oras-go/v2/registry"
	"oras.land/oras-go/v2/registry/remote"
	"oras.land/oras-go/v2/registry/remote/auth"
	"oras.land/oras-go/v2/registry/remote/retry"

	"kelp/internal/contract/build"
	"kelp/internal/contract/registries"
	"kelp/internal/host/images"
)

// push sends an archive's image to each of its names. It runs on the host, so the node
// never sees a login that can write.
func push(ctx context.Context, archive string, r build.Request) error {
	r.Images.HostCredentials = true
	gathered, err := images.Gather(ctx, r.Images, os.Environ(), images.Gathered{})
	if err != nil {
		return err
	}
	source, err := oci.NewFromTar(ctx, archive)
	if err != nil {
		return fmt.Errorf("read the built image: %w", err)
	}
	for _, name := range r.Tags {
		ref, err := reference.ParseDockerRef(name)
		if err != nil {
			return err
		}
		tag := ref.(reference.Tagged).Tag()
		target, err := repository(&gathered.Settings, ref)
		if err != nil {
			return err
		}
		pushed, err := oras.Copy(ctx, source, tag, target, tag, oras.DefaultCopyOptions)
		if err != nil {
			return fmt.Errorf("push %s: %w", name, err)
		} else if r.Progress != "quiet" {
			fmt.Fprintf(os.Stderr, "Pushed %s@%s\n", name, pushed.Digest)
		}
	}
	return nil
}

func repository(s *registries.Settings, ref reference.Named) (*remote.Repository, error) {
	name := registries.Canonical(reference.Domain(ref))
	transports, err := s.Transports((&net.Dialer{Timeout: registries.DialTimeout}).DialContext)
	if err != nil {
		return nil, err
	}
	transport := cmp.Or(transports[name], transports[""])
	transport.Proxy = http.ProxyFromEnvironment
	roots := s.APIRoots(name)
	root := roots[len(roots)-1]
	// As with Docker, a registry on loopback needs no TLS.
	address, _ := netip.ParseAddr(root.Hostname())
	plain := root.Scheme == "http" || s.Registries[name].CA == nil && (address.IsLoopback() || root.Hostname() == "localhost")

	login := s.Login(ref.Name())
	credential := auth.Credential{Username: login.Username, Password: login.Secret}
	if login.Username == "" {
		credential = auth.Credential{RefreshToken: login.Secret}
	}
	return &remote.Repository{
		Reference: registry.Reference{Registry: root.Host, Repository: reference.Path(ref)}, PlainHTTP: plain,
		Client: &auth.Client{Client: &http.Client{Transport: retry.NewTransport(transport)}, Cache: auth.NewCache(), Credential: auth.StaticCredential(root.Host, credential)},
	}, nil
}
