package uplink

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/host/net/agent"
	"kelp/internal/host/net/direct"
	"kelp/internal/host/net/mesh"
	"kelp/internal/sys/conntrack"
	"kelp/internal/sys/netns"
)

// chooseSeal decides whether pods can have direct sockets, and says what that costs.
func (l *Link) chooseSeal(o Options) {
	seal := direct.BestSeal()
	if why := l.withoutDirect(o, seal); why != "" {
		l.notes = append(l.notes, "pods get no direct sockets and take the ordinary way, since "+why)
		return
	}
	l.seal = seal
	note := "pods that ask for direct sockets get the host's own, so their TCP to each other between hosts is not encrypted"
	if o.Mesh != nil && !o.Mesh.Endpoint.Addr().IsLoopback() {
		note += fmt.Sprintf("; the other hosts must reach this one at port %d/TCP", direct.Port(o.Mesh.Endpoint.Port()))
	}
	if l.notes = append(l.notes, note); seal == direct.Unsealed {
		l.notes = append(l.notes, "direct sockets are not sealed, so a pod that has one can connect to whatever you can, even on the host's loopback; "+sealRemedy)
	}
}

const sealRemedy = "for a seal, ask an admin to run: modprobe tls"

func (l *Link) withoutDirect(o Options, seal direct.Seal) (why string) {
	// SO_BUF_LOCK came with the last of the features of seccomp that the shim needs.
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		defer unix.Close(fd)
		_, err = unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK)
	}
	switch scope, _ := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope"); {
	case err != nil:
		return "they need Linux 5.14"
	case strings.TrimSpace(string(scope)) == "3":
		return "they need ptrace, which kernel.yama.ptrace_scope=3 forbids"
	case l.driver != config.DriverBuiltin:
		return "they need the built-in network driver"
	case o.Plan.Role.IsMixed():
		return "the cluster is not kelp's"
	case seal == direct.Unsealed && !o.Plan.Config.Network.AllowUnsealedSockets:
		return "this kernel cannot keep a socket's holder from connecting it elsewhere; " + sealRemedy + "; or, if you trust all pods, set network.allowUnsealedSockets"
	}
	return ""
}

// HasDirectSockets reports whether pods can have them.
func (l *Link) HasDirectSockets() bool { return l.seal != "" }

func (l *Link) directAgentFiles(o Options, node *os.File) (*agent.DirectFiles, error) {
	thread, err := netns.Join(node)
	if err != nil {
		return nil, err
	}
	defer thread.Close()
	f := &agent.DirectFiles{Sockets: o.Sockets}
	if err := thread.Do(func() (err error) { f.Conntrack, err = conntrack.Socket(); return err }); err != nil {
		return nil, err
	}
	l.closers = append(l.closers, f.Conntrack)
	return f, nil
}

func (l *Link) directMeshFiles(o Options) (_ *mesh.DirectFiles, err error) {
	f := &mesh.DirectFiles{Sockets: o.Sockets}
	if f.Others, err = direct.Listen(o.Mesh.Endpoint); err != nil {
		return nil, err
	}
	l.closers = append(l.closers, f.Others)
	if f.Node, err = listenIn(o.Sockets, nodefs.DirectSocketName); err != nil {
		return nil, fmt.Errorf("make the socket for direct sockets: %w", err)
	}
	l.closers = append(l.closers, f.Node)
	return f, nil
}
