package cluster

import (
	"fmt"
	"net/netip"
	"os"
	"strings"

	"kelp/internal/host"
	"kelp/internal/plan"
)

// hostFiles are the files in the node's /etc that follow the host's.
func hostFiles(n *plan.Node, machineID string) plan.Files {
	resolver := fmt.Sprintf("nameserver %s\n", n.Addresses.IPv4.Gateway())
	if domains := host.SearchDomains(); len(domains) > 0 {
		resolver += "search " + strings.Join(domains, " ") + "\n"
	}
	hosts, _ := os.ReadFile("/etc/hosts")
	return plan.Files{
		"/etc/resolv.conf":                   {Data: []byte(resolver)},
		"/etc/hosts":                         {Data: []byte(nodeHosts(n, string(hosts)))},
		"/etc/hostname":                      {Data: []byte(n.Name + "\n")},
		"/etc/machine-id":                    {Data: []byte(machineID + "\n")},
		"/etc/ssl/certs/ca-certificates.crt": {Data: host.CABundle()},
	}
}

// nodeHosts keeps the host's names, so that a registry which is only in its
// /etc/hosts can be pulled from. It drops those that a block list sends nowhere.
func nodeHosts(n *plan.Node, hostsFile string) string {
	var out strings.Builder
	fmt.Fprintf(&out, "127.0.0.1 localhost\n::1 localhost\n%s %s\n", n.IP(), n.Name)
	for line := range strings.Lines(hostsFile) {
		line, _, _ = strings.Cut(line, "#")
		f := strings.Fields(line)
		if len(f) < 2 || f[1] == "localhost" {
			continue
		}
		if addr, err := netip.ParseAddr(f[0]); err == nil && (addr.IsGlobalUnicast() || addr.IsLoopback()) {
			out.WriteString(strings.Join(f, " ") + "\n")
		}
	}
	return out.String()
}
