// Package rekey is the control plane's part of kelp rotate: it replaces what the
// old keys have left in etcd.
package rekey

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"encoding/base64"
	"errors"
	"fmt"
	"strings"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.uber.org/zap"
	jose "gopkg.in/go-jose/go-jose.v2"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/apiserver/pkg/storage/value/encrypt/secretbox"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/util/keyutil"
	"k8s.io/kubernetes/pkg/serviceaccount"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/rotation"
	"kelp/internal/sys/atomicfile"
)

// KeyName is that of every encryption key. The API server tries each provider that
// has the name, so a stored Secret does not depend on how many keys came before.
const KeyName = "1"

const (
	secretKeys   = "/registry/secrets/"
	storedPrefix = "k8s:enc:secretbox:v1:" + KeyName + ":"
	pageSize     = 64
)

// RewriteSecrets encrypts every Secret with the new key, gives token Secrets new
// tokens, and clears the old values out of this member's database. It goes past the
// API server, where a webhook, a policy or an immutable Secret could refuse the write.
func RewriteSecrets(ctx context.Context) (notes []string, _ error) {
	r, err := pki.OwnRotation()
	if err != nil {
		return nil, err
	} else if r == nil || r.Stage != rotation.Refresh {
		return nil, errors.New("no rotation is at that stage")
	}
	w, err := newRewriter(r)
	if err != nil {
		return nil, err
	}
	etcd, err := clientv3.New(clientv3.Config{Context: ctx, Endpoints: []string{"unix://" + nodefs.EtcdSocket}, Logger: zap.NewNop()})
	if err != nil {
		return nil, err
	}
	defer etcd.Close()
	var revision int64
	for from, more := secretKeys, true; more; {
		page, err := etcd.Get(ctx, from, clientv3.WithRange(clientv3.GetPrefixRangeEnd(secretKeys)), clientv3.WithLimit(pageSize), clientv3.WithKeysOnly())
		if err != nil {
			return nil, err
		}
		more, revision = page.More, page.Header.Revision
		for _, kv := range page.Kvs {
			if revision, err = w.rewriteKey(ctx, etcd, string(kv.Key)); err != nil {
				return nil, fmt.Errorf("%s: %w", strings.TrimPrefix(string(kv.Key), secretKeys), err)
			}
			from = string(kv.Key) + "\x00"
		}
	}
	if w.tokens > 0 {
		notes = append(notes, fmt.Sprintf("the Secrets with a service account's token (%d) have new tokens; replace any copy that is kept outside the cluster", w.tokens))
	}
	return notes, scrub(ctx, etcd, revision)
}

// scrub removes the history before revision, and the free pages that still hold it.
func scrub(ctx context.Context, etcd *clientv3.Client, revision int64) error {
	if _, err := etcd.Compact(ctx, revision, clientv3.WithCompactPhysical()); err != nil && !errors.Is(err, rpctypes.ErrCompacted) {
		return fmt.Errorf("compact etcd: %w", err)
	}
	if _, err := etcdserverpb.NewMaintenanceClient(etcd.ActiveConnection()).Defragment(ctx, &etcdserverpb.DefragmentRequest{}); err != nil {
		return fmt.Errorf("defragment etcd: %w", err)
	}
	// etcd does not, and a power cut would bring the old file back.
	return atomicfile.SyncDir(datadir.ToSnapDir(nodefs.Etcd))
}

type rewriter struct {
	old, next  value.Transformer
	oldAccount *ecdsa.PublicKey
	signer     serviceaccount.TokenGenerator
	// tokens counts the token Secrets that have got a new token.
	tokens int
}

func newRewriter(r *pki.Rotation) (*rewriter, error) {
	// ReadRotation has checked the keys.
	cipher := func(keys pki.Files) value.Transformer {
		key, _ := base64.StdEncoding.AppendDecode(nil, keys[nodefs.EncryptionKey])
		return secretbox.NewSecretboxTransformer([32]byte(key))
	}
	oldKey, oldErr := keyutil.ParsePrivateKeyPEM(r.Old[nodefs.ServiceAccountKey])
	newKey, newErr := keyutil.ParsePrivateKeyPEM(r.New[nodefs.ServiceAccountKey])
	old, ok := oldKey.(*ecdsa.PrivateKey)
	if !ok || newErr != nil {
		return nil, errors.Join(errors.New("a service-account key is damaged"), oldErr, newErr)
	}
	signer, err := serviceaccount.JWTTokenGenerator(serviceaccount.LegacyIssuer, newKey)
	return &rewriter{old: cipher(r.Old), next: cipher(r.New), oldAccount: &old.PublicKey, signer: signer}, err
}

// rewriteKey returns a revision at which the key has nothing of the old keys.
func (w *rewriter) rewriteKey(ctx context.Context, etcd clientv3.KV, key string) (revision int64, _ error) {
	for {
		found, err := etcd.Get(ctx, key)
		if err != nil {
			return 0, err
		} else if len(found.Kvs) == 0 {
			return found.Header.Revision, nil
		}
		next, hasNewToken, err := w.rewrite(ctx, found.Kvs[0].Value)
		if err != nil || next == nil {
			return found.Header.Revision, err
		}
		// A write that came in between stands.
		put, err := etcd.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", found.Kvs[0].ModRevision)).Then(clientv3.OpPut(key, string(next))).Commit()
		if err != nil {
			return 0, err
		} else if put.Succeeded {
			if hasNewToken {
				w.tokens++
			}
			return put.Header.Revision, nil
		}
	}
}

// rewrite returns what takes the place of a stored value, or nil if it stays.
func (w *rewriter) rewrite(ctx context.Context, stored []byte) (next []byte, hasNewToken bool, _ error) {
	sealed, ours := bytes.CutPrefix(stored, []byte(storedPrefix))
	plain, _, err := w.next.TransformFromStorage(ctx, sealed, nil)
	isOld := err != nil
	if isOld {
		plain, _, err = w.old.TransformFromStorage(ctx, sealed, nil)
	}
	if !ours || err != nil {
		return nil, false, nil // The API server cannot read it either.
	}
	renewed, err := w.renewToken(ctx, plain)
	if err != nil || renewed == nil && !isOld {
		return nil, false, err
	} else if renewed != nil {
		plain = renewed
	}
	sealed, err = w.next.TransformToStorage(ctx, plain, nil)
	return append([]byte(storedPrefix), sealed...), renewed != nil, err
}

// renewToken returns nil unless the Secret has a token that the old key has signed.
func (w *rewriter) renewToken(ctx context.Context, plain []byte) ([]byte, error) {
	var secret corev1.Secret
	if _, _, err := scheme.Codecs.UniversalDeserializer().Decode(plain, nil, &secret); err != nil ||
		secret.Type != corev1.SecretTypeServiceAccountToken || !signedBy(w.oldAccount, string(secret.Data[corev1.ServiceAccountTokenKey])) {
		return nil, nil //nolint:nilerr // What is no Secret has no token.
	}
	public, private := serviceaccount.LegacyClaims(corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{
		Namespace: secret.Namespace, Name: secret.Annotations[corev1.ServiceAccountNameKey], UID: types.UID(secret.Annotations[corev1.ServiceAccountUIDKey]),
	}}, secret)
	token, err := w.signer.GenerateToken(ctx, public, private)
	if err != nil {
		return nil, err
	}
	secret.APIVersion, secret.Kind, secret.Data[corev1.ServiceAccountTokenKey] = "v1", "Secret", []byte(token)
	return runtime.Encode(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), &secret)
}

func signedBy(key *ecdsa.PublicKey, token string) bool {
	signed, err := jose.ParseSigned(token)
	if err == nil {
		_, err = signed.Verify(key)
	}
	return err == nil
}
