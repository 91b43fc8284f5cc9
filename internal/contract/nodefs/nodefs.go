// Package nodefs names the paths inside a node. The host side builds the
// node's root from them and the components find each other by them.
package nodefs

import "strconv"

// Read-only.
const (
	// Payload holds the programs that kelp carries.
	Payload = "/kelp/payload"
	Bin     = Payload + "/bin"
	// Builder is there only once a build has needed it.
	Builder = Bin + "/kelp-builder"
	// HostFiles holds the host's files that runtime: crun and CDI devices need.
	HostFiles = "/kelp/host"
	Crun      = HostFiles + "/crun"
)

// Mounts has each of the user's mounts, by its index.
const Mounts = "/kelp/mounts"

// In memory, made anew at each start.
const (
	// Etc holds the plan and the configuration generated from it.
	Etc  = "/etc/kelp"
	Plan = Etc + "/node.json"
	// Settings holds the newest of those that can change, with the logins for image pulls.
	Settings = Etc + "/settings.json"

	// Sockets is the one folder that the host side also holds open.
	Sockets = "/kelp/sockets"
	// InitSocketName and AgentSocketName are the sockets in it.
	InitSocketName  = "init.sock"
	AgentSocketName = "agent.sock"
	// RegistrySocketName is where image pulls reach the host's loopback.
	RegistrySocketName = "registry.sock"
	// ReplicasSocketName is where the host reads the other copies of the cluster's registry.
	ReplicasSocketName = "replicas.sock"
	// BlobSocketName is where the host serves the node's part of the image store.
	BlobSocketName = "blobs.sock"
	// ConnectSocketName is where the node takes the links of kelp connect.
	ConnectSocketName = "connect.sock"
	// DirectSocketName is where a pod's shim asks for a direct socket to another host.
	DirectSocketName = "direct.sock"
	// MeshSocketName is where the host learns of the other nodes, if there can be any.
	MeshSocketName = "mesh.sock"

	// Run is for the components' own short-lived files.
	Run              = "/run/kelp"
	ContainerdState  = "/run/containerd"
	ContainerdSocket = ContainerdState + "/containerd.sock"
	// Bundles has a folder for each container of a pod, named by its ID.
	Bundles = ContainerdState + "/io.containerd.runtime.v2.task/k8s.io"
	// MonitorSocket is where the monitor of containers takes a request for a pause.
	MonitorSocket = Run + "/monitor.sock"
	// EtcdSocket and ContainerdMetricsSocket answer /metrics.
	EtcdSocket              = Run + "/etcd.sock"
	ContainerdMetricsSocket = Run + "/containerd-metrics.sock"
	// BuilderRun has the builder's socket and its steps' bundles.
	BuilderRun = Run + "/builder"
	// StepRunner is the name under which the shim runs a build's steps.
	StepRunner = BuilderRun + "/kelp-step"
)

// In the node's root, where pods may add to them.
const (
	FlexVolumes = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec"

	CNIConfig = "/etc/cni/net.d"
	CNIBin    = "/opt/cni/bin"
	// CNIList is kelp's own network, and is written anew at each start.
	CNIList = CNIConfig + "/10-kelp.conflist"
)

// NotKept are the folders of the node's root that are not in Kept.
var NotKept = []string{"/dev", "/kelp", "/proc", "/run", "/sys", "/tmp", Var}

// Kept in the cluster's state folder.
const (
	// Var is where the node's data is mounted.
	Var = "/var"

	ContainerdRoot = Var + "/lib/containerd"
	KubeletRoot    = Var + "/lib/kubelet"
	Etcd           = Var + "/lib/etcd"
	// Data is for what kelp's own components keep.
	Data    = Var + "/lib/kelp"
	PKI     = Data + "/pki"
	Volumes = Data + "/volumes"
	// SharedVolumes shows the volumes in the config's storage.sharedFolder.
	SharedVolumes = Data + "/shared-volumes"
	// Kept is the node's root, but for NotKept, so that a hostPath outlives the node.
	Kept = Data + "/root"
	// IDs records which pod holds which block of user and group IDs.
	IDs = Data + "/ids"
	// ShiftedVolumes has a record of each volume whose files have the IDs of a pod's block.
	ShiftedVolumes = IDs + "/claims"
	// ImageCatalog has a record of each loaded image.
	ImageCatalog = Data + "/images"
	// Logs has one rotated file for each component.
	Logs = Var + "/log/kelp"
)

// Ports in the node's network namespace.
const (
	APIPort     = 6443
	KubeletPort = 10250
	// NodeAPIPort is where a node serves images and metrics; see package nodeapi.
	NodeAPIPort = 10247
	// KeeperPort is where the keeper takes the orders of kelp rotate, if there can be other nodes.
	KeeperPort = 10246
	// EtcdPeerPort is open only where other hosts can join.
	EtcdPeerPort = 2380
)

// SettingsSocketName is where, in Sockets, a process takes changes of the settings.
func SettingsSocketName(process string) string { return process + ".settings.sock" }

// PodLinkPrefix starts the name of the node's end of every pod's link.
const PodLinkPrefix = "pod-"

// MeshLink is the interface that leads to the other nodes, if there can be any.
const MeshLink = "mesh0"

// StagedMount is where the node finds the user's mount with this index. Init
// binds it to its place after the host's root is gone, when no link on the way
// can lead outside.
func StagedMount(index int) string { return Mounts + "/" + strconv.Itoa(index) }
