// Package rotation names the stages in which a cluster replaces its keys. Nodes
// that are one stage apart work together, and no node enters a stage before all
// have finished the one before. So the cluster works wherever a rotation stops.
package rotation

import "kelp/internal/sys/wire"

// Stage is a step of a rotation. The numbers are stored.
type Stage int

// The stages, in their order.
const (
	// Trust accepts the new keys too, and still signs and encrypts with the old.
	Trust Stage = iota + 1
	// Sign signs and encrypts with the new keys, and still accepts the old.
	Sign
	// Refresh replaces what the old keys have made: stored Secrets, and pods' tokens.
	Refresh
	// Drop accepts only the new keys.
	Drop
	// Done revokes what a holder of the old keys could have read, and forgets those keys.
	Done
)

// Progress is how far a node has come in a rotation that it has not finished.
type Progress struct {
	// From and To are the fingerprints of the cluster's old and new authority.
	From string `json:"from"`
	To   string `json:"to"`
	// Stage is the one that the node's keys are in. Finished is the same, or
	// the one before until the node's processes have followed.
	Stage    Stage `json:"stage"`
	Finished Stage `json:"finished"`
}

// Command is the command of kelp-kube that does the node's part of a stage. It
// answers in NotesFormat.
const Command = "rotate"

// The first argument of Command.
const (
	// RewriteSecrets is for a control-plane node, at Refresh.
	RewriteSecrets = "secrets"
	// RestartPods is for every node, at Refresh. Its argument is the time, in RFC
	// 3339, after which the kubelet was restarted.
	RestartPods = "pods"
	// Revoke is for a control-plane node, at Done.
	Revoke = "revoke"
)

// NotesFormat carries what the user should know.
var NotesFormat = wire.Format[[]string]{MaxBytes: 64 << 10}
