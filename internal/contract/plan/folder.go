package plan

import (
	"strings"

	"kelp/internal/contract/nodefs"
)

// Folder is how the user knows the node's state, for messages about its files.
type Folder struct {
	// Name is what kelp's --name takes.
	Name string `json:"name"`
	// Data is the path on the host of nodefs.Var.
	Data string `json:"data"`
}

// OnHost turns a path below nodefs.Var into the host's.
func (f Folder) OnHost(path string) string { return f.Data + strings.TrimPrefix(path, nodefs.Var) }

// LossRemedy says how to go on after the loss of data that nothing can replace.
func (n *Node) LossRemedy() string {
	remove := "kelp --name " + n.Folder.Name + " delete"
	switch {
	case n.Role.IsSibling():
		return "put it back from a backup, or run " + remove + ", and the cluster's next start makes the node anew"
	case n.Role.IsWorker():
		return "put it back from a backup, or run " + remove + " and join again"
	case n.Role.HasJoined() || len(n.Servers) > 1:
		return "the other control-plane nodes have the objects: run " + remove + ", which also removes this node's volumes, and join again with a new token; if most are lost, restore a snapshot"
	}
	return "put it back from a backup, or run " + remove + ", which also removes the volumes, and then restore a snapshot (kelp snapshot restore) or start afresh (kelp up)"
}
