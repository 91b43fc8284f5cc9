package nodeapi

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/registries"
	"kelp/internal/node/containerd/registry"
	"kelp/internal/node/daemons/nodeapi/nodetls"
	"kelp/internal/node/settings"
	"kelp/internal/sys/health"
	"kelp/internal/sys/unixsock"
)

// replicas lists the control-plane nodes that have the cluster's registry, and those of
// them that may answer. It also counts the control-plane nodes.
func (f *Follower) replicas() (all, present []registry.Replica, controlPlanes int) {
	nodes, _ := f.nodes.List(labels.Everything()) // A cache does not fail.
	for _, node := range nodes {
		m, ok := member.FromNode(node.Name, node.Annotations)
		if !ok || !m.ControlPlane() {
			continue
		}
		controlPlanes++
		if port := node.Annotations[RegistryAnnotation]; port != "" {
			r := registry.Replica{Node: m.Name, Addr: f.node.Addresses.IPv4.Node(m.Index), Port: port}
			if all = append(all, r); !isAway(node) {
				present = append(present, r)
			}
		}
	}
	slices.SortFunc(all, func(a, b registry.Replica) int { return cmp.Compare(a.Node, b.Node) })
	return all, present, controlPlanes
}

// followReplicas tells containerd where the cluster's registry is.
func (f *Follower) followReplicas() error {
	all, present, _ := f.replicas()
	onThisHost := len(all) == 1 && (all[0].Node == f.node.Name || f.node.Role.IsSibling() && all[0].Addr == f.node.Addresses.IPv4.Node(0))
	if onThisHost {
		present = nil
	} else if len(present) == 0 {
		present = all // A pull must fail, and not find some other registry at this host's port.
	}
	return registry.SetReplicas(present)
}

// checkReplicas warns, on a node that has the registry, of what its loss would take with it.
func (f *Follower) checkReplicas() health.Report {
	if f.nodes == nil || f.node.Role.IsWorker() {
		return health.Report{}
	}
	all, _, controlPlanes := f.replicas()
	own := slices.IndexFunc(all, func(r registry.Replica) bool { return r.Node == f.node.Name })
	if own < 0 {
		return health.Report{}
	} else if len(all) == 1 && controlPlanes > 1 {
		return health.Warning("no other control-plane node has a copy of the registry; run kelp up --registry on their hosts")
	}
	if i := slices.IndexFunc(all, func(r registry.Replica) bool { return r.Port != all[own].Port }); i >= 0 {
		return health.Warning("the registry has the port %s here and %s on the node %s, and an image's name works only while a node has its port; give them the same registry.port", all[own].Port, all[i].Port, all[i].Node)
	}
	return health.Report{}
}

// ServeReplicas lets this node's host read the other copies of the cluster's registry,
// until ctx ends. GET / lists their nodes, and /NODE is the /v2 of one.
func (f *Follower) ServeReplicas(ctx context.Context) error {
	if f.node.Role.IsWorker() || !f.node.Shared() {
		<-ctx.Done()
		return nil
	}
	sockets, err := os.Open(nodefs.Sockets)
	if err != nil {
		return err
	}
	defer sockets.Close()
	l, err := unixsock.Listen(sockets, nodefs.ReplicasSocketName)
	if err != nil {
		return err
	}
	others := func() []registry.Replica {
		_, present, _ := f.replicas()
		return slices.DeleteFunc(present, func(r registry.Replica) bool { return r.Node == f.node.Name })
	}
	transport, mux := nodetls.Transport(nodefs.Admin), http.NewServeMux()
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) {
		var names []string
		for _, r := range others() {
			names = append(names, r.Node)
		}
		respond(w, names, nil)
	})
	mux.HandleFunc("GET /{node}/{path...}", func(w http.ResponseWriter, r *http.Request) {
		all := others()
		i := slices.IndexFunc(all, func(other registry.Replica) bool { return other.Node == r.PathValue("node") })
		if i < 0 {
			http.Error(w, errUnreachable.Error(), http.StatusBadGateway)
			return
		}
		answer, err := target{name: all[i].Node, addr: all[i].Addr}.call(r.Context(), transport, r.Method, replicaPath+"/"+r.PathValue("path"), nil)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		relayAnswer(w, answer)
	})
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 30 * time.Second}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	return server.Serve(l)
}

// replicaPath is registry.ClusterPath for another copy, which may also read the index.
const replicaPath = "/replica/v2"

// serveRegistry passes a read on to the cluster's registry, on this node's host.
func (s Server) serveRegistry(w http.ResponseWriter, r *http.Request) {
	path, isReplica := strings.CutPrefix(r.URL.Path, replicaPath)
	if path = strings.TrimPrefix(path, registry.ClusterPath); path == registries.IndexPath && !isReplica {
		http.Error(w, "only another copy of the registry may read its index", http.StatusForbidden)
		return
	}
	now, err := settings.Load()
	if err != nil || !now.Config.Registry.Enabled {
		http.Error(w, "the cluster's registry is not enabled", http.StatusServiceUnavailable)
		return
	}
	c, err := s.hostClient()
	if err != nil {
		respond(w, nil, err)
		return
	}
	e := c.OwnEndpoints(now.Config.Registry.Host(), registries.Login{})[0]
	e.URL.Scheme, e.URL.Path = "http", e.URL.Path+path
	read := (&http.Request{Method: r.Method, URL: e.URL, Header: r.Header}).WithContext(r.Context())
	answer, err := e.HTTP.Transport.RoundTrip(read)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadGateway)
		return
	}
	relayAnswer(w, answer)
}

func relayAnswer(w http.ResponseWriter, answer *http.Response) {
	defer answer.Body.Close()
	for _, name := range []string{"Content-Type", "Content-Length", "Content-Range", registries.DigestHeader, registries.ChangedHeader} {
		w.Header()[name] = answer.Header[name]
	}
	w.WriteHeader(answer.StatusCode)
	_, _ = io.Copy(w, answer.Body) // The reader finds a failure by the length.
}
