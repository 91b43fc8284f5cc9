package outbound

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"kelp/internal/host/net/access"
	"kelp/internal/host/net/poll"
	"kelp/internal/host/net/sock"
	"kelp/internal/host/net/transit"
)

// inlets are the gateway's sockets at which the flows of one protocol arrive.
type inlets struct {
	Config
	loop  *poll.Loop
	spec  sock.Spec
	ready func(fd int)
	open  map[netip.AddrPort]int
}

func openInlets(c Config, loop *poll.Loop, spec sock.Spec, ready func(fd int)) (*inlets, error) {
	in := &inlets{c, loop, spec, ready, map[netip.AddrPort]int{}}
	return in, in.update()
}

func (in *inlets) addresses() (list []netip.AddrPort) {
	for _, f := range in.Spec.Families() {
		if in.Intercept {
			list = append(list, netip.AddrPortFrom(access.Loopback(f.Host()), transit.ProxyPort))
			continue
		}
		for _, port := range in.Policy.HostPorts() {
			list = append(list, netip.AddrPortFrom(f.Host(), port))
		}
	}
	return list
}

// update must be called in the gateway's namespace, while the loop runs nothing else.
func (in *inlets) update() error {
	wanted := in.addresses()
	for address, fd := range in.open {
		if !slices.Contains(wanted, address) {
			in.loop.Drop(fd)
			delete(in.open, address)
		}
	}
	for _, address := range wanted {
		if _, ok := in.open[address]; ok {
			continue
		}
		fd, err := in.spec.Listen(address)
		if err != nil {
			return err
		}
		if err := in.loop.Add(fd, unix.EPOLLIN, poll.Func(func(uint32) { in.ready(fd) })); err != nil {
			return err
		}
		in.open[address] = fd
	}
	return nil
}
