package controlplane

import (
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/controller-manager/pkg/clientbuilder"
)

// accountServer is an API server that knows of one account, and notes the requests.
type accountServer struct {
	// open holds back every answer until it is closed.
	open chan struct{}

	mu             sync.Mutex
	exists, refuse bool
	requests       []string
}

func (s *accountServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	<-s.open
	s.mu.Lock()
	defer s.mu.Unlock()
	request := r.Method + " " + strings.TrimPrefix(r.URL.Path, "/api/v1/namespaces/kube-system")
	s.requests = append(s.requests, strings.TrimSpace(request+" "+r.Header.Get("Authorization")))
	w.Header().Set("Content-Type", "application/json")
	answer := "{}"
	switch {
	case request == "POST /serviceaccounts":
		if s.exists, s.refuse = !s.refuse, false; !s.exists {
			w.WriteHeader(http.StatusForbidden)
		}
	case strings.Contains(request, "/serviceaccounts/") && !s.exists:
		w.WriteHeader(http.StatusNotFound)
	case strings.HasSuffix(request, "/token"):
		answer = `{"spec":{"expirationSeconds":3600},"status":{"token":"secret"}}`
	}
	_, _ = io.WriteString(w, answer)
}

func TestUpstreamsControllersWaitForAnAccountOnlyWhenTheyUseIt(t *testing.T) {
	const get, create = "GET /serviceaccounts/job", "POST /serviceaccounts"
	for name, c := range map[string]struct {
		isNew, exists, refuse bool
		want                  []string
	}{
		"a new cluster":  {isNew: true, want: []string{create, get}},
		"an old cluster": {exists: true, want: []string{get, get}},
		"a lost account": {want: []string{get, create, get}},
		"a refusal":      {isNew: true, refuse: true, want: []string{create, get, "GET", create}},
	} {
		t.Run(name, func(t *testing.T) {
			api := &accountServer{open: make(chan struct{}), exists: c.exists, refuse: c.refuse}
			server := httptest.NewServer(api)
			defer server.Close()
			config := &rest.Config{Host: server.URL}
			manager, err := withBackgroundAccounts(t.Context(), config, c.isNew)
			if err != nil {
				t.Fatal(err)
			}
			blocked := time.AfterFunc(time.Minute, func() { close(api.open) })
			controller, err := clientbuilder.NewDynamicClientBuilder(config, manager.CoreV1(), "kube-system").Client("job")
			if !blocked.Stop() {
				t.Fatal("making a controller's client waited for the server")
			}
			close(api.open)
			if err == nil {
				err = controller.CoreV1().RESTClient().Get().AbsPath("/work").Do(t.Context()).Error()
			}
			if want := append(c.want, "POST /serviceaccounts/job/token", "GET /work Bearer secret"); err != nil || !slices.Equal(api.requests, want) {
				t.Errorf("requests %q, %v; want %q", api.requests, err, want)
			}
		})
	}
}
