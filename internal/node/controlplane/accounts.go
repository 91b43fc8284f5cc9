package controlplane

import (
	"context"
	"io"
	"net/http"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
)

// withBackgroundAccounts returns a client for the controller manager that makes the
// controllers' ServiceAccounts in the background. Upstream makes some forty in turn,
// with three requests each, before it starts any controller.
//
// The first question about an account is answered at once, as if the account existed.
// Upstream ignores what the answer holds. It asks again before it gets a token, and
// would then make the account itself, so a failure in the background does no harm.
func withBackgroundAccounts(ctx context.Context, config *rest.Config, isNew bool) (*kubernetes.Clientset, error) {
	direct, err := typedcorev1.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	accounts := direct.ServiceAccounts(metav1.NamespaceSystem)
	config = rest.CopyConfig(config)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return &backgroundAccounts{next: next, ensure: func(name string) {
			if err := ensureAccount(ctx, accounts, name, isNew); err != nil {
				klog.ErrorS(err, "Cannot make a controller's account; will retry when it is needed", "name", name)
			}
		}}
	})
	return kubernetes.NewForConfig(config)
}

// ensureAccount asks first, unless the cluster is new: a needless write would be put to the user's webhooks.
func ensureAccount(ctx context.Context, accounts typedcorev1.ServiceAccountInterface, name string, isNew bool) error {
	if !isNew {
		if _, err := accounts.Get(ctx, name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			return err
		}
	}
	_, err := accounts.Create(ctx, &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}

type backgroundAccounts struct {
	next   http.RoundTripper
	ensure func(name string)
	// ensured has a channel for each account's name, which is closed once ensure has returned.
	ensured sync.Map
}

func (b *backgroundAccounts) WrappedRoundTripper() http.RoundTripper { return b.next }

func (b *backgroundAccounts) RoundTrip(r *http.Request) (*http.Response, error) {
	name, ok := strings.CutPrefix(r.URL.Path, "/api/v1/namespaces/"+metav1.NamespaceSystem+"/serviceaccounts/")
	if !ok || r.Method != http.MethodGet {
		return b.next.RoundTrip(r)
	}
	done := make(chan struct{})
	if earlier, asked := b.ensured.LoadOrStore(name, done); asked {
		select {
		case <-earlier.(chan struct{}):
		case <-r.Context().Done():
		}
		return b.next.RoundTrip(r)
	}
	go func() {
		defer close(done)
		b.ensure(name)
	}()
	return &http.Response{
		StatusCode: http.StatusOK,
		Header:     http.Header{"Content-Type": {"application/json"}},
		Body:       io.NopCloser(strings.NewReader(`{"apiVersion":"v1","kind":"ServiceAccount"}`)),
		Request:    r,
	}, nil
}
