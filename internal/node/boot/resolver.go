package boot

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"kelp/internal/contract/plan"
)

const resolvConf = "/etc/resolv.conf"

// writeResolvConf gives the node, and each pod that starts from now on, the host's
// search domains. The file is mounted, so it must be written in place.
func writeResolvConf(n *plan.Node, s plan.Settings) error {
	text := fmt.Sprintf("nameserver %s\n", n.Addresses.IPv4.Gateway())
	if len(s.Search) > 0 {
		text += "search " + strings.Join(s.Search, " ") + "\n"
	}
	// It is not emptied first, so a reader always finds the server.
	f, err := os.OpenFile(generated+resolvConf, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(text)
	return errors.Join(err, f.Truncate(int64(len(text))), f.Close())
}
