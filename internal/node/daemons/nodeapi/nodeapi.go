// Package nodeapi is a node's second HTTPS server, beside the kubelet's, and its
// client. The cluster's admin can manage the node's images there, and read the
// node's part of a snapshot. Other nodes read the cluster's loaded images and its registry
// from a control-plane node. Whoever may read the kubelet's metrics can read those of
// etcd, containerd and CoreDNS.
package nodeapi

import (
	"context"
	"crypto/tls"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/klog/v2"
	kubelet "k8s.io/kubernetes/pkg/kubelet/server"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/registries"
	"kelp/internal/node/containerd/registry"
	"kelp/internal/node/daemons/nodeapi/nodetls"
)

// Server is one node's end.
type Server struct {
	Node *plan.Node
	// Auth, CertFile and KeyFile are the kubelet's.
	Auth              kubelet.AuthInterface
	CertFile, KeyFile string
	Follower          *Follower

	// hostClient is made once, so that reads of the registry share its connections.
	hostClient func() (*registry.Client, error)
}

// Run serves until ctx ends.
func (s Server) Run(ctx context.Context) error {
	s.hostClient = sync.OnceValues(func() (*registry.Client, error) { return registry.NewClient(&registries.Settings{}, s.Node.Addresses) })
	mux := http.NewServeMux()
	mux.Handle("GET "+imagesPath, s.guard(isAdmin, http.HandlerFunc(serveList)))
	mux.Handle("POST "+imagesPath, s.guard(isAdmin, http.HandlerFunc(s.serveLoad)))
	mux.Handle("POST "+taggedPath, s.guard(isAdmin, http.HandlerFunc(s.serveLoad)))
	mux.Handle("DELETE "+imagesPath, s.guard(isAdmin, http.HandlerFunc(serveRemove)))
	mux.Handle("POST "+pullPath, s.guard(isAdmin, http.HandlerFunc(servePull)))
	mux.Handle("POST "+prunePath, s.guard(isAdmin, http.HandlerFunc(servePrune)))
	mux.Handle("POST "+catchUpPath, s.guard(isAdmin, http.HandlerFunc(s.serveCatchUp)))
	if !s.Node.Role.IsWorker() {
		mux.Handle("GET "+changesPath, s.guard(isNode, http.HandlerFunc(serveChanges)))
		mux.Handle("GET "+partPath, s.guard(isNode, http.HandlerFunc(servePart)))
		mux.Handle("GET "+registry.ClusterPath+"/", s.guard(isNode, http.HandlerFunc(s.serveRegistry)))
		mux.Handle("GET "+replicaPath+"/", s.guard(isAdmin, http.HandlerFunc(s.serveRegistry)))
	}
	mux.Handle(snapshotPath, s.guard(isAdmin, http.HandlerFunc(s.serveSnapshot)))
	for component, handler := range metrics(s.Node) {
		mux.Handle("GET /metrics/"+component, s.guard(s.kubeletAllows, handler))
	}
	server := &http.Server{
		Addr: fmt.Sprintf(":%d", nodefs.NodeAPIPort), Handler: mux,
		ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 90 * time.Second, HTTP2: nodetls.Pings,
		TLSConfig: &tls.Config{
			// Auth verifies it.
			ClientAuth: tls.RequestClientCert,
			// Read each time, since the host renews it.
			GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
				cert, err := tls.LoadX509KeyPair(s.CertFile, s.KeyFile)
				return &cert, err
			},
		},
	}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	return server.ListenAndServeTLS("", "")
}

func (s Server) guard(allow func(user.Info, *http.Request) bool, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch who, ok, err := s.Auth.AuthenticateRequest(r); {
		case err != nil || !ok:
			http.Error(w, "Unauthorized", http.StatusUnauthorized)
		case !allow(who.User, r):
			http.Error(w, fmt.Sprintf("Forbidden: %s may not %s %s", who.User.GetName(), r.Method, r.URL.Path), http.StatusForbidden)
		default:
			next.ServeHTTP(w, r)
		}
	})
}

// isAdmin wants the name as well as the group, which the API server has too
// when it passes on another's request.
func isAdmin(u user.Info, _ *http.Request) bool {
	return u.GetName() == nodefs.AdminUser && slices.Contains(u.GetGroups(), user.SystemPrivilegedGroup)
}

func isNode(u user.Info, _ *http.Request) bool {
	return slices.Contains(u.GetGroups(), user.NodesGroup)
}

func (s Server) kubeletAllows(u user.Info, r *http.Request) bool {
	return slices.ContainsFunc(s.Auth.GetRequestAttributes(r.Context(), u, r), func(a authorizer.Attributes) bool {
		decision, _, err := s.Auth.Authorize(r.Context(), a)
		if err != nil {
			klog.ErrorS(err, "Cannot authorize a request", "user", u.GetName(), "path", r.URL.Path)
		}
		return decision == authorizer.DecisionAllow
	})
}
