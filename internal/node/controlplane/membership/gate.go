// Package membership is the control plane's side of joining. It approves new nodes,
// stops a node from claiming what is another's, and shuts a node out as soon as its
// Node object is deleted. Upstream cannot, as it revokes no certificate.
package membership

import (
	"context"
	"crypto"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	certutil "k8s.io/client-go/util/cert"

	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/plan"
)

// gate stands before the API server's own handlers.
type gate struct {
	plan   *plan.Node
	admin  kubernetes.Interface
	synced func() bool

	mu sync.RWMutex
	// members holds them by name.
	members map[string]entry
}

// An entry is one member. Its context ends with its membership.
type entry struct {
	member.Member
	ctx context.Context
	end context.CancelFunc
}

// Gate makes the server of c honour a member's certificates only while it is
// one, and answer the paths of package member. nodes is the server's own informer.
func Gate(c *server.Config, nodes cache.SharedInformer, n *plan.Node, admin kubernetes.Interface) error {
	g := &gate{plan: n, admin: admin, members: map[string]entry{}}
	registration, err := nodes.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    g.observe,
		UpdateFunc: func(_, obj any) { g.observe(obj) },
		DeleteFunc: func(obj any) {
			if name, err := cache.DeletionHandlingObjectToName(obj); err == nil {
				g.record(member.Member{Name: name.Name})
			}
		},
	})
	if err != nil {
		return err
	}
	g.synced = registration.HasSynced
	build := c.BuildHandlerChainFunc
	c.BuildHandlerChainFunc = func(api http.Handler, c *server.Config) http.Handler { return g.before(build(api, c)) }
	return nil
}

func (g *gate) observe(obj any) {
	if node, ok := obj.(*corev1.Node); ok {
		m, isMember := member.FromNode(node.Name, node.Annotations)
		if !isMember || node.DeletionTimestamp != nil {
			m.Identity = ""
		}
		g.record(m)
	}
}

// record notes a member, or for one with no identity that there is none.
func (g *gate) record(m member.Member) {
	g.mu.Lock()
	defer g.mu.Unlock()
	e, had := g.members[m.Name]
	if had && e.Identity != m.Identity {
		e.end()
		delete(g.members, m.Name)
	}
	if m.Identity == "" {
		return
	} else if e.Identity != m.Identity {
		e.ctx, e.end = context.WithCancel(context.Background())
	}
	e.Member = m
	g.members[m.Name] = e
}

// find returns the member with this key. A name, if given, must be its own.
func (g *gate) find(name string, key crypto.PublicKey) (entry, error) {
	if !g.synced() {
		return entry{}, apierrors.NewServiceUnavailable("the server is starting")
	}
	identity := pki.Fingerprint(key)
	g.mu.RLock()
	defer g.mu.RUnlock()
	if e := g.members[name]; e.Identity == identity {
		return e, nil
	} else if name == "" {
		for _, e := range g.members {
			if e.Identity == identity {
				return e, nil
			}
		}
	}
	return entry{}, apierrors.NewUnauthorized(member.ErrNoMember.Error())
}

func (g *gate) before(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.TLS == nil || len(r.TLS.PeerCertificates) == 0 {
			next.ServeHTTP(w, r)
			return
		}
		// The handshake has proved that the client has this certificate's key.
		cert := r.TLS.PeerCertificates[0]
		name, ours := pki.MemberName(cert), strings.HasPrefix(r.URL.Path, member.PathPrefix)
		if name == "" && !ours {
			next.ServeHTTP(w, r)
			return
		}
		e, err := g.find(name, cert.PublicKey)
		switch {
		case err != nil:
			reply(w, nil, err)
		case ours:
			answer, err := g.answer(r, e.Member, cert.PublicKey)
			reply(w, answer, err)
		default:
			// This ends the member's watches too.
			ctx, cancel := context.WithCancel(r.Context())
			defer cancel()
			defer context.AfterFunc(e.ctx, cancel)()
			next.ServeHTTP(w, r.WithContext(ctx))
		}
	})
}

func reply(w http.ResponseWriter, answer any, err error) {
	if err == nil {
		responsewriters.WriteRawJSON(http.StatusOK, answer, w)
		return
	}
	status := responsewriters.ErrorToAPIStatus(err)
	responsewriters.WriteRawJSON(int(status.Code), status, w)
}

func (g *gate) answer(r *http.Request, m member.Member, key crypto.PublicKey) (any, error) {
	if r.Method != http.MethodPost {
		return nil, apierrors.NewBadRequest("use POST")
	}
	switch r.URL.Path {
	case member.PathWelcome:
		return g.welcome(m)
	case member.PathCredentials:
		data, err := os.OpenRoot(nodefs.Var)
		if err != nil {
			return nil, err
		}
		defer data.Close()
		return pki.Grant(data, g.plan.Addresses, m, key, time.Now())
	case member.PathLeave:
		return struct{}{}, g.admin.CoreV1().Nodes().Delete(r.Context(), m.Name, metav1.DeleteOptions{})
	}
	return nil, apierrors.NewBadRequest(fmt.Sprintf("version mismatch: the cluster's kelp does not know %q; upgrade it", r.URL.Path))
}

func (g *gate) welcome(m member.Member) (member.Welcome, error) {
	own := g.plan.Member
	if own == nil {
		return member.Welcome{}, errors.New("the cluster was started with no address for other nodes")
	}
	ca, err := certutil.CertsFromFile(nodefs.CACert)
	if err != nil {
		return member.Welcome{}, err
	}
	// This node's own object may still be that of its last start.
	w := member.Welcome{Cluster: g.plan.Cluster, CA: ca[0].Raw, Addresses: g.plan.Addresses, Self: m, Members: []member.Member{*own}}
	g.mu.RLock()
	defer g.mu.RUnlock()
	for _, e := range g.members {
		if e.Name != own.Name {
			w.Members = append(w.Members, e.Member)
		} else if e.Endpoint.Port() == own.Endpoint.Port() && e.MeshKey == own.MeshKey && e.API == own.API {
			w.Members[0] = e.Member // It knows of a change of address.
		}
	}
	return w, nil
}
