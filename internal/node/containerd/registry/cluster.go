package registry

import (
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"strings"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/registries"
	"kelp/internal/node/daemons/nodeapi/nodetls"
	"kelp/internal/sys/atomicfile"
)

// The cluster's own registry is at localhost on the first node's host. A node on
// another host reads it through the first node.
const (
	// ClusterPath is the registry's /v2 on the first node's node API.
	ClusterPath = "/registry/v2"
	// clusterFile has the registry's port and the first node's address, on another host.
	clusterFile = nodefs.Run + "/registry"
)

// SetClusterRegistry sends this node's pulls from a port of localhost to the first
// node. With no port, it sends none.
func SetClusterRegistry(port string, first netip.Addr) error {
	if port == "" {
		return os.RemoveAll(clusterFile)
	}
	return atomicfile.Write(clusterFile, fmt.Appendf(nil, "%s %s", port, netip.AddrPortFrom(first, nodefs.NodeAPIPort)), 0o600)
}

func clusterRegistry(name string) (Endpoint, bool) {
	data, err := os.ReadFile(clusterFile)
	port, first, _ := strings.Cut(string(data), " ")
	if u := (url.URL{Host: name}); err != nil || u.Port() != port || !registries.IsLocalName(u.Hostname()) && u.Hostname() != "127.0.0.1" {
		return Endpoint{}, false
	}
	return Endpoint{URL: &url.URL{Scheme: "https", Host: first, Path: ClusterPath}, HTTP: &http.Client{Transport: nodetls.Transport(nodefs.Kubelet)}}, true
}
