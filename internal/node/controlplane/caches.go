package controlplane

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"kelp/internal/sys/health"
)

// caches follows the watches with which the scheduler or the controller manager
// fills its caches. Either waits for ever, and in silence, for one that fails.
type caches struct {
	component string
	// elected is set where the component runs only on the node that leads.
	elected bool

	mu sync.Mutex
	// answers has the HTTP status of the last watch of each path, or 0 before the first.
	answers map[string]int
}

// controllers are the caches of the two components that act on objects.
type controllers struct{ scheduler, manager *caches }

func newCaches(component string, elected bool) *caches {
	return &caches{component: component, elected: elected, answers: map[string]int{}}
}

// observe wraps the transport of the component's client.
func (c *caches) observe(next http.RoundTripper) http.RoundTripper { return observer{next, c} }

type observer struct {
	next   http.RoundTripper
	caches *caches
}

func (o observer) WrappedRoundTripper() http.RoundTripper { return o.next }

func (o observer) RoundTrip(r *http.Request) (*http.Response, error) {
	if !fillsCache(r) {
		return o.next.RoundTrip(r)
	}
	o.caches.record(r.URL.Path, 0)
	response, err := o.next.RoundTrip(r)
	if err == nil {
		o.caches.record(r.URL.Path, response.StatusCode)
	}
	return response, err
}

// fillsCache reports whether r is an informer's watch, or the list before it. It
// leaves out informers of metadata alone, since custom resources come and go.
func fillsCache(r *http.Request) bool {
	if r.Method != http.MethodGet || strings.Contains(r.URL.Path, "/namespaces/") || strings.Contains(r.Header.Get("Accept"), "as=PartialObjectMetadata") {
		return false
	}
	query := r.URL.Query()
	return query.Has("watch") || query.Has("resourceVersion") && query.Has("limit")
}

// record keeps only the answers that say whether a watch can work at all.
func (c *caches) record(path string, status int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, known := c.answers[path]; !known && status == 0 || status == http.StatusOK || refusal(status) {
		c.answers[path] = status
	}
}

func refusal(status int) bool {
	return status == http.StatusNotFound || status == http.StatusForbidden || status == http.StatusUnauthorized
}

// errFilling means that a component has yet to fill its caches.
var errFilling = errors.New("it is still filling its caches")

// check says why the component cannot work, if it cannot.
func (c *caches) check() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	var err error
	if len(c.answers) == 0 {
		err = errFilling
	}
	for _, path := range slices.Sorted(maps.Keys(c.answers)) {
		switch status := c.answers[path]; {
		case status == http.StatusNotFound:
			return fmt.Errorf("it cannot watch %s: %w; serve that API with apiServer.flags.runtime-config, or turn off the feature gate or controller that needs it",
				path, apierrors.NewGenericServerResponse(status, http.MethodGet, schema.GroupResource{}, "", "", 0, false))
		case refusal(status):
			err = fmt.Errorf("it cannot watch %s: %s; see its RBAC rules and the flags for authorization", path, http.StatusText(status))
		case status == 0 && err == nil:
			err = errFilling
		}
	}
	return err
}

// started reports whether the component runs on this node.
func (c *caches) started() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.answers) > 0
}

func (c *caches) health(context.Context) health.Report {
	if err := c.check(); err != nil && !errors.Is(err, errFilling) {
		return health.Problem("%s does not work: %v", c.component, err)
	}
	return health.Report{}
}
