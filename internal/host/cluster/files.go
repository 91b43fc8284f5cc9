package cluster

import (
	"fmt"
	"os"

	"kelp/internal/contract/plan"
	"kelp/internal/host/probe"
)

// etcFiles are the files in the node's /etc that depend on the node or the host. The
// host's own names are not among them, since they may change: the agent's DNS has those.
func etcFiles(n *plan.Node, machineID string) plan.Files {
	files := plan.Files{
		"/etc/hosts":                         {Data: fmt.Appendf(nil, "127.0.0.1 localhost\n::1 localhost\n%s %s\n", n.IP(), n.Name)},
		"/etc/hostname":                      {Data: []byte(n.Name + "\n")},
		"/etc/machine-id":                    {Data: []byte(machineID + "\n")},
		"/etc/ssl/certs/ca-certificates.crt": {Data: probe.CABundle()},
	}
	// Charts mount it, to show the host's time. A program takes an empty one for UTC.
	zone, _ := os.ReadFile("/etc/localtime")
	files["/etc/localtime"] = plan.File{Data: zone}
	return files
}
