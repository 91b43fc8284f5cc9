// Package layout names the paths inside a node. The host side builds the
// node's root from them and the components find each other by them.
package layout

// Read-only.
const (
	// Payload holds the programs that kelp carries.
	Payload = "/kelp/payload"
	Bin     = Payload + "/bin"
	// Borrowed holds the host's files that runtime: crun and CDI devices need.
	Borrowed = "/kelp/host"
	Crun     = Borrowed + "/crun"
)

// In memory, made anew at each start.
const (
	// Etc holds the plan and the configuration generated from it.
	Etc  = "/etc/kelp"
	Plan = Etc + "/node.json"
	// Registries holds the mirrors, the proxy and the logins for image pulls.
	Registries = Etc + "/registries.json"

	// Sockets is the one folder that the host side also holds open.
	Sockets = "/kelp/sockets"
	// InitSocketName and AgentSocketName are the sockets in it.
	InitSocketName  = "init.sock"
	AgentSocketName = "agent.sock"
	// RegistrySocketName is where image pulls reach the host's loopback.
	RegistrySocketName = "registry.sock"
	// MeshSocketName is where the host learns of the other nodes, if there can be any.
	MeshSocketName = "mesh.sock"

	// Run is for the components' own short-lived files.
	Run              = "/run/kelp"
	ContainerdState  = "/run/containerd"
	ContainerdSocket = ContainerdState + "/containerd.sock"
	// EtcdSocket and ContainerdMetricsSocket answer /metrics.
	EtcdSocket              = Run + "/etcd.sock"
	ContainerdMetricsSocket = Run + "/containerd-metrics.sock"

	FlexVolumes = "/usr/libexec/kubernetes/kubelet-plugins/volume/exec"

	CNIConfig = "/etc/cni/net.d"
	CNIBin    = "/opt/cni/bin"
)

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
	// Kept holds the folders outside /var that outlive the node, such as /data.
	Kept = Data + "/root"
	// IDs records which pod holds which block of user and group IDs.
	IDs = Data + "/ids"
	// Logs has one rotated file for each component.
	Logs = Var + "/log/kelp"
)

// Ports in the node's network namespace.
const (
	APIPort     = 6443
	KubeletPort = 10250
	// NodeAPIPort is where a node serves images and metrics; see package nodeapi.
	NodeAPIPort = 10247
	// EtcdPeerPort is open only where other hosts can join.
	EtcdPeerPort = 2380
)

// MeshLink is the interface that leads to the other nodes, if there can be any.
const MeshLink = "mesh0"
