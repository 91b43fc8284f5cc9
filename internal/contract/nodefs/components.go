package nodefs

// The components that init supervises. Each is a command of kelp-kube and has
// a log of that name.
const (
	ControlPlane = "control-plane"
	Containerd   = "containerd"
	Node         = "node"
)

// BuilderLog is the log of the builder, which runs only while it is needed.
const BuilderLog = "builder"

// Init is the name of the node's first process.
const Init = "init"

// Identity names a certificate and its key, kept together in one file.
type Identity string

// The identities of a cluster.
const (
	Admin             Identity = "admin"
	APIServer         Identity = "apiserver"
	KubeletClient     Identity = "apiserver-kubelet-client"
	FrontProxyClient  Identity = "front-proxy-client"
	ControllerManager Identity = "controller-manager"
	Scheduler         Identity = "scheduler"
	Kubelet           Identity = "kubelet"
	KubeletServer     Identity = "kubelet-server"
	KubeProxy         Identity = "kube-proxy"
	EtcdPeer          Identity = "etcd-peer"
	// NodeAddons is what kelp's own controllers in the node process act as.
	NodeAddons Identity = "node-addons"
)

// The groups of NodeAddons, on a control-plane node and on a worker.
const (
	NodeAddonsGroup   = "kelp:nodes"
	WorkerAddonsGroup = "kelp:workers"
)

// AdminUser is the name in Admin's certificate.
const AdminUser = "kelp-admin"

// The user names of Kubelet and NodeAddons, before the node's name.
const (
	KubeletUser    = "system:node:"
	NodeAddonsUser = "kelp:node:"
)

// File is the path of the identity's PEM file.
func (id Identity) File() string { return PKI + "/" + string(id) + ".pem" }

// Kubeconfig is the path of a kubeconfig that acts as id.
func Kubeconfig(id Identity) string { return Etc + "/" + string(id) + ".kubeconfig" }

// The cluster's long-lived keys.
const (
	CACert            = PKI + "/ca.crt"
	CAKey             = PKI + "/ca.key"
	FrontProxyCACert  = PKI + "/front-proxy-ca.crt"
	FrontProxyCAKey   = PKI + "/front-proxy-ca.key"
	EtcdCACert        = PKI + "/etcd-ca.crt"
	EtcdCAKey         = PKI + "/etcd-ca.key"
	ServiceAccountKey = PKI + "/service-account.key"
	// EncryptionKey is 32 random bytes, in base64, that encrypt Secrets at rest.
	EncryptionKey = PKI + "/encryption.key"
	// Rotation holds the old and the new keys while kelp rotate is unfinished.
	Rotation = PKI + "/rotation.json"
)

// ClusterDomain is the DNS domain of Services and pods.
const ClusterDomain = "cluster.local"

// CustomDNS is the ConfigMap in kube-system with the users' additions to the DNS server.
const CustomDNS = "coredns-custom"
