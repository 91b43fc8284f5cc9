package containerd

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/containerd/containerd/v2/core/diff"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/containerd/containerd/v2/core/metadata"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/core/transfer"
	"github.com/containerd/containerd/v2/core/transfer/local"
	ociregistry "github.com/containerd/containerd/v2/core/transfer/registry"
	"github.com/containerd/containerd/v2/core/unpack"
	"github.com/containerd/containerd/v2/pkg/reference"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/errdefs"
	"github.com/containerd/platforms"
	"github.com/containerd/plugin"
	pluginregistry "github.com/containerd/plugin/registry"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/registries"
	"kelp/internal/node/containerd/image"
	"kelp/internal/node/containerd/registry"
	"kelp/internal/node/containerd/store"
	"kelp/internal/node/settings"
)

// puller is upstream's transfer service with kelp's way to the registries.
// Upstream's own way takes its proxy from the environment, which every shim
// would inherit, and would look for localhost in the node.
type puller struct {
	upstream transfer.Transferrer
	client   *atomic.Pointer[registry.Client]
}

// followRegistries keeps a client with the newest settings. A pull ends with the
// client that it began with.
func followRegistries(n *plan.Node) (*atomic.Pointer[registry.Client], error) {
	var newest atomic.Pointer[registry.Client]
	return &newest, settings.Follow(nodefs.Containerd, func(c plan.Change) error {
		client, err := registry.NewClient(&c.Settings.Registries, n.Addresses)
		if err == nil && c.Step != plan.Check {
			newest.Store(client)
		}
		return err
	})
}

func registerPuller(images *store.Store, client *atomic.Pointer[registry.Client]) {
	pluginregistry.Register(&plugin.Registration{
		Type:     plugins.TransferPlugin,
		ID:       "local",
		Requires: []plugin.Type{plugins.LeasePlugin, plugins.MetadataPlugin, plugins.DiffPlugin, plugins.SnapshotPlugin},
		InitFn: func(ic *plugin.InitContext) (any, error) {
			db, err := single[*metadata.DB](ic, plugins.MetadataPlugin)
			if err != nil {
				return nil, err
			}
			leaser, err := single[leases.Manager](ic, plugins.LeasePlugin)
			if err != nil {
				return nil, err
			}
			applier, err := single[diff.Applier](ic, plugins.DiffPlugin)
			if err != nil {
				return nil, err
			}
			return puller{client: client, upstream: local.NewTransferService(db.ContentStore(), metadata.NewImageStore(db), local.TransferConfig{
				Leases:                 leaser,
				MaxConcurrentDownloads: 3,
				DuplicationSuppressor:  &keyedLocks{},
				UnpackPlatforms: []unpack.Platform{{
					Platform:       platforms.OnlyOS(platforms.DefaultSpec()),
					SnapshotterKey: images.Snapshotter,
					Snapshotter:    images.Layers(),
					Applier:        applier,
				}},
			})}, nil
		},
	})
}

// single returns the one plugin of a kind.
func single[T any](ic *plugin.InitContext, kind plugin.Type) (T, error) {
	instance, err := ic.GetSingle(kind)
	typed, ok := instance.(T)
	if err == nil && !ok {
		err = fmt.Errorf("the %s plugin is a %T", kind, instance)
	}
	return typed, err
}

type podLoginKey struct{}

// passPullCredentials hands a pod's pull secret to the puller, which cannot
// read it from the registry object that CRI makes.
func passPullCredentials(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	if pull, ok := req.(*cri.PullImageRequest); ok && pull.GetAuth() != nil {
		auth := pull.GetAuth()
		login, err := registries.AuthEntry{
			Auth: auth.Auth, Username: auth.Username, Password: auth.Password, IdentityToken: auth.IdentityToken,
		}.Login()
		if err != nil {
			return nil, fmt.Errorf("the pull secret: %w", err)
		}
		ctx = context.WithValue(ctx, podLoginKey{}, login)
	}
	return next(ctx, req)
}

// Transfer pulls an image.
func (p puller) Transfer(ctx context.Context, from, to any, opts ...transfer.Opt) error {
	remote, ok := from.(*ociregistry.OCIRegistry)
	if !ok {
		return fmt.Errorf("transfer from %T: %w", from, errdefs.ErrNotImplemented)
	}
	ref, err := reference.Parse(remote.Image())
	if err != nil {
		return err
	}
	podLogin, _ := ctx.Value(podLoginKey{}).(registries.Login)
	resolver := p.client.Load().Resolver(ref.Locator, podLogin)
	if err := p.upstream.Transfer(ctx, source{remote.Image(), resolver}, to, opts...); err != nil {
		return err
	}
	// If an image was loaded under the name meanwhile, the pulled one has it now.
	_, err = image.NodeCatalog.Remove(remote.Image())
	return err
}

// source is one image in a registry.
type source struct {
	ref      string
	resolver remotes.Resolver
}

func (s source) String() string { return s.ref }

func (s source) Resolve(ctx context.Context) (string, ocispec.Descriptor, error) {
	return s.resolver.Resolve(ctx, s.ref)
}

func (s source) Fetcher(ctx context.Context, ref string) (transfer.Fetcher, error) {
	return s.resolver.Fetcher(ctx, ref)
}
