package registry

import (
	"encoding/json"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"slices"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/registries"
	"kelp/internal/node/containerd/registry/replicas"
	"kelp/internal/node/daemons/nodeapi/nodetls"
	"kelp/internal/sys/atomicfile"
)

// The cluster's own registry is at localhost on the hosts of the control-plane nodes
// that have it. The other nodes read it through those.
const (
	// ClusterPath is the registry's /v2 on such a node's node API.
	ClusterPath = "/registry/v2"
	// clusterFile lists the Replicas, unless the only one is on this host.
	clusterFile = nodefs.Run + "/registry"
)

// A Replica is a control-plane node that has the cluster's registry.
type Replica struct {
	Node string     `json:"node"`
	Addr netip.Addr `json:"addr"`
	// Port is the registry's on that node's host.
	Port string `json:"port"`
}

// SetReplicas sends this node's pulls from the replicas' ports of localhost to them.
func SetReplicas(all []Replica) error {
	if len(all) == 0 {
		return os.RemoveAll(clusterFile)
	}
	data, err := json.Marshal(all)
	if err != nil {
		return err
	}
	return atomicfile.Write(clusterFile, data, 0o600)
}

func clusterRegistry(name string) (Endpoint, bool) {
	var all []Replica
	data, _ := os.ReadFile(clusterFile)
	u := url.URL{Host: name}
	if json.Unmarshal(data, &all) != nil || !registries.IsLocalName(u.Hostname()) && u.Hostname() != "127.0.0.1" ||
		!slices.ContainsFunc(all, func(r Replica) bool { return r.Port == u.Port() }) {
		return Endpoint{}, false
	}
	transport := replicas.Transport{Next: nodetls.Transport(nodefs.Kubelet)}
	for _, r := range all {
		transport.Hosts = append(transport.Hosts, netip.AddrPortFrom(r.Addr, nodefs.NodeAPIPort).String())
	}
	return Endpoint{URL: &url.URL{Scheme: "https", Host: transport.Hosts[0], Path: ClusterPath}, HTTP: &http.Client{Transport: transport}}, true
}
