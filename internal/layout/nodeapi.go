package layout

// NodeAPIPort is where a node serves images and metrics; see package nodeapi.
const NodeAPIPort = 10247

// AdminUser is the name in Admin's certificate.
const AdminUser = "kelp-admin"

// The sockets that answer /metrics.
const (
	EtcdSocket              = Run + "/etcd.sock"
	ContainerdMetricsSocket = Run + "/containerd-metrics.sock"
)
