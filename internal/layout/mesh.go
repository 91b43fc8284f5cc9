package layout

// In a node that others can join, or that has joined.
const (
	// MeshLink is the interface that leads to the other nodes.
	MeshLink = "mesh0"
	// MeshSocketName is the socket in Sockets at which the host learns of them.
	MeshSocketName = "mesh.sock"
)
