package direct

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/direct"
)

// ResetDenied ends the direct connections that are no longer allowed. allowed is given each one's
// addresses on the host. The host keeps no copy of such a socket, since a copy would keep it open,
// so this looks through the node's processes: in the outer user namespace, it can open no others.
func (p *Pods) ResetDenied(allowed func(_ direct.Label, actual direct.Flow) bool) {
	// A socket that is on offer is in no process of the node yet.
	p.offering.Lock()
	defer p.offering.Unlock()
	// A process that ends meanwhile has no sockets left.
	folders, _ := filepath.Glob("/proc/[0-9]*/fd")
	for _, folder := range folders {
		pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(folder)))
		entries, _ := os.ReadDir(folder)
		if len(entries) == 0 || pid == os.Getpid() {
			continue
		}
		pidfd, err := unix.PidfdOpen(pid, 0)
		if err != nil {
			continue
		}
		for _, entry := range entries {
			number, _ := strconv.Atoi(entry.Name())
			if target, _ := os.Readlink(filepath.Join(folder, entry.Name())); !strings.HasPrefix(target, "socket:") {
				continue
			} else if fd, err := unix.PidfdGetfd(pidfd, number, 0); err == nil {
				label, isDirect := direct.LabelOf(fd)
				if actual := direct.FlowOf(fd).Unmap(); isDirect && actual.Peer.IsValid() && !allowed(label, actual) && direct.Disconnect(fd) != nil {
					_ = unix.Shutdown(fd, unix.SHUT_RDWR) // It is all that TLSLayer allows.
				}
				unix.Close(fd)
			}
		}
		unix.Close(pidfd)
	}
}
