// Package state is the folder in which kelp keeps clusters:
//
//	payloads/ID/                 unpacked programs, shared by all clusters
//	image-store/                 the blobs of images, shared by all clusters
//	snapshots/NAME/              the snapshots that kelp saves by itself, which outlast the cluster
//	tmp/                         trials, and clusters that are being deleted
//	clusters/NAME/cluster.json   the Record, with the format's version
//	clusters/NAME/kubeconfig
//	clusters/NAME/snapshots.json which snapshots the node has saved, if any
//	clusters/NAME/registry/      what was pushed to the cluster's registry
//	clusters/NAME/nodes/NAME/    lock, host, the sockets, member.key, peers.json, logs/, blobs/, stage/ and data/
//
// Only data/ is ever visible in a node. A node that has joined another cluster
// has a folder like a cluster's, so hosts that share a home can each run one.
package state

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"syscall"

	"kelp/internal/host/imagestore"
	"kelp/internal/host/localregistry"
)

// Home is the state folder.
type Home string

// FindHome returns the state folder that the environment asks for.
func FindHome(getenv func(string) string) (Home, error) {
	var dir string
	switch {
	case getenv("KELP_HOME") != "":
		dir = getenv("KELP_HOME")
	case filepath.IsAbs(getenv("XDG_DATA_HOME")):
		dir = filepath.Join(getenv("XDG_DATA_HOME"), "kelp")
	case getenv("HOME") != "":
		dir = filepath.Join(getenv("HOME"), ".local", "share", "kelp")
	default:
		return "", errors.New("HOME is not set; set it, or set KELP_HOME to a folder for kelp's state")
	}
	dir, err := filepath.Abs(dir)
	return Home(dir), err
}

// Payloads is the store of package payload.
func (h Home) Payloads() string { return filepath.Join(string(h), "payloads") }

// ImageStore is the store of package imagestore.
func (h Home) ImageStore() imagestore.Store {
	return imagestore.Store(filepath.Join(string(h), "image-store"))
}

// Snapshots has a folder for each cluster that has saved a snapshot by itself.
func (h Home) Snapshots() string { return filepath.Join(string(h), "snapshots") }

// Temp holds the folders of package scratch.
func (h Home) Temp() string { return filepath.Join(string(h), "tmp") }

func (h Home) clusters() string { return filepath.Join(string(h), "clusters") }

// A name becomes a folder, a hostname and a label's value.
var validName = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?$`)

// Cluster returns the folder of the named cluster, which need not exist.
func (h Home) Cluster(name string) (Cluster, error) {
	if !validName.MatchString(name) {
		return Cluster{}, fmt.Errorf("%q is not a cluster name: use 1 to 40 lower-case letters, digits and inner hyphens", name)
	}
	return Cluster{Home: h, Name: name}, nil
}

// Clusters lists the clusters that exist, by name.
func (h Home) Clusters() ([]Cluster, error) {
	entries, err := os.ReadDir(h.clusters())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var clusters []Cluster
	for _, entry := range entries {
		if c, err := h.Cluster(entry.Name()); err == nil && c.Exists() {
			clusters = append(clusters, c)
		}
	}
	return clusters, nil
}

// Cluster is the folder of one cluster.
type Cluster struct {
	Home Home   `json:"home"`
	Name string `json:"name"`
}

// Dir is the cluster's folder.
func (c Cluster) Dir() string { return filepath.Join(c.Home.clusters(), c.Name) }

// Context is the cluster's name in a kubeconfig.
func (c Cluster) Context() string { return "kelp-" + c.Name }

// Kubeconfig is a file with just this cluster.
func (c Cluster) Kubeconfig() string { return filepath.Join(c.Dir(), "kubeconfig") }

// SnapshotHistory is the file of package snapshots.
func (c Cluster) SnapshotHistory() string { return filepath.Join(c.Dir(), "snapshots.json") }

// Registry is what was pushed to the cluster's registry.
func (c Cluster) Registry() localregistry.Images {
	return localregistry.Images{Store: c.Home.ImageStore(), Dir: filepath.Join(c.Dir(), "registry")}
}

// Blobs are those of the node's images.
func (c Cluster) Blobs() imagestore.Holder {
	return imagestore.Holder{Store: c.Home.ImageStore(), Dir: filepath.Join(string(c.Node()), "blobs")}
}

func (c Cluster) recordFile() string { return filepath.Join(c.Dir(), "cluster.json") }

// Exists reports whether the cluster has a record or any data.
func (c Cluster) Exists() bool {
	_, recordErr := os.Lstat(c.recordFile())
	_, dataErr := os.Lstat(c.Node().Data())
	// A fault of the file system must not pass for an absent cluster.
	absent := func(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) }
	return !absent(recordErr) || !absent(dataErr)
}

// Node is the folder of the node, which has the same name.
func (c Cluster) Node() Node { return Node(filepath.Join(c.Dir(), "nodes", c.Name)) }

// Node is the folder of one node.
type Node string

// The keeper's sockets in a Node.
const (
	ControlSocket = "control.sock"
	// BuilderSocket leads to BuildKit's API.
	BuilderSocket = "builder.sock"
)

// Lock is held by the keeper while the node runs, and by whoever deletes it.
func (n Node) Lock() string { return filepath.Join(string(n), lockName) }

// Logs has the logs of the processes outside the sandbox.
func (n Node) Logs() string { return filepath.Join(string(n), "logs") }

// Stage is the empty folder on which the node's root is mounted.
func (n Node) Stage() string { return filepath.Join(string(n), "stage") }

// Data is the node's /var.
func (n Node) Data() string { return filepath.Join(string(n), "data") }
