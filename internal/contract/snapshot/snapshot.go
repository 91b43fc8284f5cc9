// Package snapshot is the file that kelp snapshot writes and reads: a tar
// archive, compressed with zstd, whose checksum covers all of it.
//
//	snapshot.json   the Manifest; always first
//	registry/...    the images of the cluster's registry, as its folder has them
//	keys/NAME       the cluster's lasting keys
//	images/...      the loaded images, as an OCI layout
//	etcd.db         the objects, as etcdctl snapshot save writes them
//	var/...         volumes, by their path in the node; a folder before its files
//	nodes/NAME/...  another node's part: its images/, its var/ and its report.json
//	report.json     the Report; always last
//
// Owners are the IDs that pods see, so they mean the same for every user. The
// nodes make all but the manifest and the registry, and a file may come from anyone,
// so both pass the same checks.
package snapshot

import (
	"path"
	"slices"
	"strings"
	"time"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/subpath"
	"kelp/internal/sys/wire"
)

// Format is the version of the file that this kelp writes. It reads every
// earlier one. Format 2 adds images, the registry, other nodes, sparse files, and
// hostPaths in /var/log and /var/tmp.
const Format = 2

// The entries with fixed names.
const (
	manifestEntry = "snapshot.json"
	ObjectsEntry  = "etcd.db"
	ReportEntry   = "report.json"
)

// Keys maps entries to the node's files. Certificates are issued anew from them.
var Keys = map[string]string{
	"keys/ca.crt":              nodefs.CACert,
	"keys/ca.key":              nodefs.CAKey,
	"keys/front-proxy-ca.crt":  nodefs.FrontProxyCACert,
	"keys/front-proxy-ca.key":  nodefs.FrontProxyCAKey,
	"keys/service-account.key": nodefs.ServiceAccountKey,
	"keys/encryption.key":      nodefs.EncryptionKey,
	RotationEntry:              nodefs.Rotation,
}

// RotationEntry is the one of Keys that a snapshot has only if kelp rotate was unfinished.
const RotationEntry = "keys/rotation.json"

// Pending is where a restored node finds its objects, until etcd has taken them.
const Pending = nodefs.Data + "/restore.db"

// PendingNodes lists, as JSON, the other Nodes that a restored cluster keeps.
const PendingNodes = nodefs.Data + "/restore-nodes.json"

// Manifest is what the host knows of the cluster.
type Manifest struct {
	Format     int       `json:"format"`
	Created    time.Time `json:"created"`
	Kelp       string    `json:"kelp"`
	Kubernetes string    `json:"kubernetes"`
	// Node is the name of the node that saved it, which objects refer to.
	Node      string        `json:"node"`
	MachineID string        `json:"machineID"`
	Addresses addrs.Plan    `json:"addresses"`
	Config    config.Config `json:"config"`
	Parts
	// Architecture is that of the images, as Go names it.
	Architecture string `json:"architecture,omitempty"`
	// SingleID is set if the volumes' files have no owners, since the node had one ID.
	SingleID bool `json:"singleID"`
}

// Parts are what a snapshot has beside the objects and keys. Only the user leaves
// one out.
type Parts struct {
	// Volumes is set if the volumes have their files.
	Volumes bool `json:"volumes"`
	// Images is set if it has the loaded images.
	Images bool `json:"images"`
	// AllNodes is set if the other nodes were asked for their parts.
	AllNodes bool `json:"allNodes"`
}

// Request is how the host asks its node for a snapshot, and that node another for its part.
type Request struct {
	Parts
	// Partial lets the save go on without a node that does not answer.
	Partial bool `json:"partial,omitempty"`
	// Skip names nodes to go without, as if they did not answer.
	Skip []string `json:"skip,omitempty"`
	// Saved has the digest of each image that the snapshot has already, by its name.
	Saved map[string]string `json:"saved,omitempty"`
}

// RequestFormat carries a Request.
var RequestFormat = wire.Format[Request]{MaxBytes: 8 << 20}

// Report is what a node found as it saved.
type Report struct {
	// Claims counts the volumes of the default StorageClass.
	Claims     int      `json:"claims"`
	OtherNodes []string `json:"otherNodes,omitempty"`
	// Unanswered are those of OtherNodes that were to give a part, and did not.
	Unanswered []string `json:"unanswered,omitempty"`
	// Machine is set in another node's part. The Manifest has that of the node that saved.
	Machine Machine `json:"machine,omitzero"`
	// LoadedImages names the node's, whether or not they were saved. Another node
	// names only those that are its own.
	LoadedImages []string `json:"loadedImages,omitempty"`
	// Warnings say where the copy may fall short.
	Warnings []string `json:"warnings,omitempty"`
}

// Machine is what a node's files depend on, as in the Manifest.
type Machine struct {
	Architecture string `json:"architecture"`
	SingleID     bool   `json:"singleID"`
}

var (
	// Passages lead to volumes, and are the node's own.
	Passages = []string{nodefs.Var, nodefs.Var + "/lib", nodefs.Var + "/log", nodefs.Data}
	// nodeOwn is what a node makes anew.
	nodeOwn = []string{
		nodefs.Data, nodefs.Etcd, nodefs.KubeletRoot, nodefs.ContainerdRoot,
		nodefs.Var + "/lib/cni", nodefs.Var + "/run", nodefs.Logs, nodefs.Var + "/log/pods", nodefs.Var + "/log/containers",
	}
)

// IsVolume reports whether a clean path in the node is one that only pods write to.
func IsVolume(file string) bool {
	within := func(dir string) bool { return subpath.Within(file, dir) }
	return within(nodefs.Volumes) || within(nodefs.Kept) ||
		within(nodefs.Var) && !slices.Contains(Passages, file) && !slices.ContainsFunc(nodeOwn, within)
}

// ReachesVolumes reports whether a clean path in the node is a volume, or has any below it.
func ReachesVolumes(file string) bool { return IsVolume(file) || slices.Contains(Passages, file) }

// VolumeOf returns the top of the volume that has file.
func VolumeOf(file string) string {
	for {
		dir := path.Dir(file)
		if dir == nodefs.Volumes || dir == nodefs.Kept || !IsVolume(dir) {
			return file
		}
		file = dir
	}
}

// InData turns a path in the node into one in its data folder.
func InData(file string) string { return strings.TrimPrefix(file, nodefs.Var+"/") }

// AttributePrefix starts the PAX record of an extended attribute.
const AttributePrefix = "SCHILY.xattr."

// MadeByNode reports whether each start puts that file into the node's root.
// hollow is set for a link or an empty file, which is what most of them are.
func MadeByNode(file string, hollow bool) bool {
	within := func(dir string) bool { return subpath.Within(file, nodefs.Kept+dir) }
	return within("/kelp") || within(nodefs.CNIList) || hollow && slices.ContainsFunc([]string{"/bin", "/sbin", "/etc", nodefs.CNIBin}, within)
}
