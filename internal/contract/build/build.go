// Package build is what kelp build, its client and the node's builder say to each other.
// Beyond this they speak BuildKit's API.
package build

import (
	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/wire"
)

// The commands of kelp-builder that others start.
const (
	// ConnectCommand, in the node, joins its input and output to the builder.
	ConnectCommand = "connect"
	// ClientCommand, on the host, carries out a Request.
	ClientCommand = "client"
)

// Connect is the command line for the node's shell server.
var Connect = []string{nodefs.Builder, ConnectCommand}

// The descriptors that the client starts with, after the standard three.
const (
	FDRequest = iota + 3
	// FDBuilder is a socket that leads to the builder.
	FDBuilder
)

// Request is one kelp build. Its paths are as the user gave them.
type Request struct {
	Context, Dockerfile string
	// Tags are full names.
	Tags []string
	// Args and Labels are by name.
	Args, Labels map[string]string
	Target       string
	Secrets      []Secret
	NoCache      bool
	// Output is the file for an OCI archive, if there is to be one.
	Output string
	Push   bool
	// Images has the cluster's settings for registries, for a push.
	Images   config.Images
	Progress string
}

// Secret is a file, or else a variable, that a step may mount.
type Secret struct{ ID, File, Env string }

// RequestFormat is that of FDRequest.
var RequestFormat = wire.Format[Request]{MaxBytes: 32 << 20}

// ReportKey has, in the answer to a build, how its images were loaded, in imagereport.LoadFormat.
const ReportKey = "kelp.report"
