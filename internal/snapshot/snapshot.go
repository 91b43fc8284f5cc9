// Package snapshot is the file that kelp snapshot writes and reads: a tar
// archive, compressed with zstd, whose checksum covers all of it.
//
//	snapshot.json   the Manifest; always first
//	keys/NAME       the cluster's lasting keys
//	etcd.db         the objects, as etcdctl snapshot save writes them
//	var/...         volumes, by their path in the node; a folder before its files
//	report.json     the Report; always last
//
// Owners are the IDs that pods see, so they mean the same for every user. The
// node makes all but the manifest, and a file may come from anyone, so both pass
// the same checks.
package snapshot

import (
	"path"
	"slices"
	"strings"
	"time"

	"kelp/internal/config"
	"kelp/internal/layout"
	"kelp/internal/net/addrs"
	"kelp/internal/subpath"
)

// Format is the version of the file that this kelp writes. It reads every
// earlier one.
const Format = 1

// The entries with fixed names.
const (
	manifestEntry = "snapshot.json"
	objectsEntry  = "etcd.db"
	reportEntry   = "report.json"
)

// keys maps entries to the node's files. Certificates are issued anew from them.
var keys = map[string]string{
	"keys/ca.crt":              layout.CACert,
	"keys/ca.key":              layout.CAKey,
	"keys/front-proxy-ca.crt":  layout.FrontProxyCACert,
	"keys/front-proxy-ca.key":  layout.FrontProxyCAKey,
	"keys/service-account.key": layout.ServiceAccountKey,
	"keys/encryption.key":      layout.EncryptionKey,
}

// Pending is where a restored node finds its objects, until etcd has taken them.
const Pending = layout.Data + "/restore.db"

// Manifest is what the host knows of the cluster.
type Manifest struct {
	Format     int       `json:"format"`
	Created    time.Time `json:"created"`
	Kelp       string    `json:"kelp"`
	Kubernetes string    `json:"kubernetes"`
	// Node is the first node's name, which objects refer to.
	Node      string        `json:"node"`
	MachineID string        `json:"machineID"`
	Addresses addrs.Plan    `json:"addresses"`
	Config    config.Config `json:"config"`
	// Volumes is set if the volumes have their files.
	Volumes bool `json:"volumes"`
	// SingleID is set if those files have no owners, since the node had one ID.
	SingleID bool `json:"singleID"`
}

// Report is what the node found as it saved.
type Report struct {
	// Claims counts the volumes of the default StorageClass.
	Claims     int      `json:"claims"`
	OtherNodes []string `json:"otherNodes,omitempty"`
	// Warnings say where the copy may fall short.
	Warnings []string `json:"warnings,omitempty"`
}

var (
	// passages lead to volumes, and are the node's own.
	passages = []string{layout.Var, layout.Var + "/lib", layout.Data}
	// nodeOwn is what a node makes anew.
	nodeOwn = []string{
		layout.Data, layout.Etcd, layout.KubeletRoot, layout.ContainerdRoot,
		layout.Var + "/lib/cni", layout.Var + "/log", layout.Var + "/run", layout.Var + "/tmp",
	}
)

// IsVolume reports whether a clean path in the node is one that only pods write to.
func IsVolume(file string) bool {
	within := func(dir string) bool { return subpath.Within(file, dir) }
	return within(layout.Volumes) || within(layout.Kept) ||
		within(layout.Var) && !slices.Contains(passages, file) && !slices.ContainsFunc(nodeOwn, within)
}

// volumeOf returns the top of the volume that has file.
func volumeOf(file string) string {
	for {
		dir := path.Dir(file)
		if dir == layout.Volumes || dir == layout.Kept || !IsVolume(dir) {
			return file
		}
		file = dir
	}
}

// inData turns a path in the node into one in its data folder.
func inData(file string) string { return strings.TrimPrefix(file, layout.Var+"/") }

// attributePrefix starts the PAX record of an extended attribute.
const attributePrefix = "SCHILY.xattr."
