package hoststore

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/metadata"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/plugins/content/local"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	bolt "go.etcd.io/bbolt"

	"kelp/internal/host/imagestore"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// node is upstream's metadata database, on a real host's side.
type node struct {
	*Content
	holder imagestore.Holder
	db     *metadata.DB
}

func newNode(t *testing.T, store imagestore.Store) node {
	dir, err := os.MkdirTemp("", "node") // A test's own folder has too long a name for a socket.
	check(t, err)
	t.Cleanup(func() { check(t, os.RemoveAll(dir)) })
	host := &imagestore.NodeServer{Holder: imagestore.Holder{Store: store, Dir: t.TempDir()}}
	l, err := net.Listen("unix", dir+"/socket")
	check(t, err)
	server := &http.Server{Handler: host.Handler()}
	go func() { _ = server.Serve(l) }() // It ends with Close.
	t.Cleanup(func() { server.Close() })
	own, err := local.NewStore(dir + "/content")
	check(t, err)
	file, err := bolt.Open(dir+"/meta.db", 0o600, nil)
	check(t, err)
	t.Cleanup(func() { file.Close() })
	c := &Content{Store: own, Host: NewClient(dir + "/socket")}
	db := metadata.NewDB(file, c, nil)
	check(t, db.Init(t.Context()))
	return node{c, host.Holder, db}
}

func newStore(t *testing.T) imagestore.Store {
	return imagestore.Store(filepath.Join(t.TempDir(), "store"))
}

func describe(algorithm digest.Algorithm, data []byte) ocispec.Descriptor {
	return ocispec.Descriptor{Digest: algorithm.FromBytes(data), Size: int64(len(data))}
}

func TestContainerdsBlobsAreOnTheHost(t *testing.T) {
	n, ctx, random := newNode(t, newStore(t)), namespaces.WithNamespace(t.Context(), "test"), rand.NewChaCha8([32]byte{1})
	cs := n.db.ContentStore()
	for _, c := range []struct {
		ref       string
		size      int
		algorithm digest.Algorithm
	}{{"empty", 0, digest.SHA256}, {"large", 3 << 20, digest.SHA256}, {"sha512", 70000, digest.SHA512}, {InNodeRef + "pause", 10, digest.SHA256}} {
		data := make([]byte, c.size)
		_, _ = random.Read(data)
		blob := describe(c.algorithm, data)
		check(t, content.WriteBlob(ctx, cs, c.ref, bytes.NewReader(data), blob))
		_, onHost := n.holder.Has(blob.Digest)
		if _, err := n.Store.Info(ctx, blob.Digest); onHost == (err == nil) || onHost == strings.HasPrefix(c.ref, InNodeRef) {
			t.Errorf("%s is on the host: %t, and in the node: %v", c.ref, onHost, err)
		}
		r, err := cs.ReaderAt(ctx, blob)
		check(t, err)
		if all, err := io.ReadAll(content.NewReader(r)); err != nil || !bytes.Equal(all, data) {
			t.Fatalf("%s reads as %d bytes: %v", c.ref, len(all), err)
		}
		for range 20 {
			offset, part := int(random.Uint64()%uint64(c.size+1)), make([]byte, 1+random.Uint64()%100000)
			got, err := r.ReadAt(part, int64(offset))
			if want := data[offset:min(offset+len(part), c.size)]; !bytes.Equal(part[:got], want) || (err != nil) != (got < len(part)) || err != nil && err != io.EOF {
				t.Fatalf("%s at %d: got %d bytes and %v, want %d", c.ref, offset, got, err, len(want))
			}
		}
		check(t, r.Close())
	}
	if err := content.WriteBlob(ctx, cs, "wrong", strings.NewReader("other"), describe(digest.SHA256, []byte("right"))); !errdefs.IsFailedPrecondition(err) {
		t.Errorf("the wrong content gave %v", err)
	}
	_, err := n.db.GarbageCollect(ctx)
	check(t, err)
	if left, err := n.holder.List(); err != nil || len(left) > 0 {
		t.Errorf("the collector left %v: %v", left, err)
	}
}

func TestABlobCanBeBegunAnew(t *testing.T) {
	n, ctx := newNode(t, newStore(t)), namespaces.WithNamespace(t.Context(), "test")
	w, err := n.db.ContentStore().Writer(ctx, content.WithRef("ref"))
	check(t, err)
	if _, err := n.db.ContentStore().Writer(ctx, content.WithRef("ref")); !errdefs.IsUnavailable(err) {
		t.Errorf("a second writer got %v", err)
	}
	_, first := io.WriteString(w, "wrong")
	truncated := w.Truncate(0)
	_, second := io.WriteString(w, "right")
	// A differ asks for the digest before it commits.
	if want := digest.FromString("right"); w.Digest() != want {
		t.Errorf("the digest is %s", w.Digest())
	}
	check(t, errors.Join(first, truncated, second, w.Commit(ctx, 5, w.Digest())))
	if all, _ := n.holder.List(); len(all) != 1 {
		t.Errorf("the host has %v", all)
	}
}

func TestANodeGetsAnotherNodesBlobOnlyWithItsKey(t *testing.T) {
	store, ctx := newStore(t), namespaces.WithNamespace(t.Context(), "test")
	first, second := newNode(t, store), newNode(t, store)
	pulled, loaded := describe(digest.SHA256, []byte("pulled")), describe(digest.SHA256, []byte("loaded"))
	pull := func(n node, blob ocispec.Descriptor, key, registrys string) (downloaded bool, _ error) {
		body, _, err := n.Host.Pull(ctx, blob.Digest, key, func() (io.ReadCloser, int64, error) {
			downloaded = true
			return io.NopCloser(strings.NewReader(registrys)), blob.Size, nil
		})
		check(t, err)
		defer body.Close()
		return downloaded, content.WriteBlob(ctx, n.db.ContentStore(), key, body, blob)
	}
	// A registry that names a blob which it does not have must not open that blob to its key.
	if _, err := pull(first, loaded, "stranger's", "forged"); err == nil {
		t.Fatal("a forged blob passed")
	}
	check(t, content.WriteBlob(ctx, first.db.ContentStore(), "load", strings.NewReader("loaded"), loaded))
	_, err := pull(first, pulled, "login", "pulled")
	check(t, err)

	for _, blob := range []ocispec.Descriptor{pulled, loaded} {
		if _, err := second.ReaderAt(ctx, blob); !errdefs.IsNotFound(err) {
			t.Errorf("a read of another node's blob gave %v", err)
		}
		check(t, second.Delete(ctx, blob.Digest))
		// A node may say what it likes, and gains nothing without the content.
		_, err := second.Host.ask(ctx, http.MethodPut, "/cache", blob.Digest, http.Header{"Kelp-Key": {"stranger's"}})
		check(t, err)
		if downloaded, err := pull(second, blob, "stranger's", "forged"); !downloaded || err == nil {
			t.Errorf("another key got the blob")
		}
		if _, held := first.holder.Has(blob.Digest); !held {
			t.Error("one node has removed another's blob")
		}
	}
	if downloaded, err := pull(second, pulled, "login", "forged"); downloaded || err != nil {
		t.Errorf("the same key downloaded it again: %v", err)
	}
}
