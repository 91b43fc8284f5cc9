package uplink

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strconv"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/config"
	"kelp/internal/host/net/transit"
)

// outLink is the gateway's interface to another driver.
const outLink = "out0"

// tapBits is the length of the IPv4 network on a tap device.
const tapBits = 24

// tapWays are the addresses between the gateway and a program on a tap device.
// The IPv6 ones are fixed in slirp4netns.
var tapWays = []transit.Way{
	{Address: netip.MustParseAddr("169.254.107.100"), Router: netip.MustParseAddr("169.254.107.2")},
	{Address: netip.MustParseAddr("fd00::100"), Router: netip.MustParseAddr("fd00::2")},
}

// tapDrivers are the programs that kelp falls back to, best first.
var tapDrivers = []config.Driver{config.DriverPasta, config.DriverSlirp4netns}

func (l *Link) attachDriver(ctx context.Context, o Options, spec transit.Spec, intercept func(*transit.Gateway) error) error {
	if l.driver != "" && l.driver != config.DriverBuiltin {
		var err error
		if l.driver == config.DriverLXCUserNIC {
			err = l.attachBridge(ctx, o)
		} else {
			err = l.attachTap(spec)
		}
		if err != nil {
			return fmt.Errorf("network.driver %s: %w", l.driver, err)
		}
		return nil
	}
	err := intercept(l.gateway)
	if l.driver == config.DriverBuiltin || !errors.Is(err, transit.ErrNoTProxy) {
		l.driver = config.DriverBuiltin
		return err
	}
	if l.driver, err = fallback(); err != nil {
		return err
	}
	l.notes = append(l.notes, fallbackNote(l.driver))
	return l.attachTap(spec)
}

// fallback chooses the driver for a kernel without tproxy.
func fallback() (config.Driver, error) {
	const remedy = "ask an admin to run: modprobe nft_tproxy"
	tun, err := openTun()
	if err != nil {
		return "", fmt.Errorf("%w, and no other driver can stand in (%w); %s", transit.ErrNoTProxy, err, remedy)
	}
	tun.Close()
	for _, driver := range tapDrivers {
		if _, err := exec.LookPath(string(driver)); err == nil {
			return driver, nil
		}
	}
	return "", fmt.Errorf("%w; install pasta or slirp4netns, or %s", transit.ErrNoTProxy, remedy)
}

func fallbackNote(driver config.Driver) string {
	return fmt.Sprintf("%v, so outgoing traffic goes through %s, which is slower; an admin can run: modprobe nft_tproxy", transit.ErrNoTProxy, driver)
}

// attachTap makes a tap device that outlives the driver's program, so that the
// routes through it stand when the program restarts.
func (l *Link) attachTap(spec transit.Spec) error {
	program, err := exec.LookPath(string(l.driver))
	if err != nil {
		return fmt.Errorf("%s is not on the PATH; install it, or choose another driver", l.driver)
	}
	if err := l.gateway.Do(makeTap); err != nil {
		return err
	}
	ways := tapWays[:len(spec.Families())]
	// Whatever its flags, a program's own address must not lead to the host's loopback.
	var routers []netip.Addr
	for _, w := range ways {
		routers = append(routers, w.Router)
	}
	if err := l.gateway.Forward(outLink, transit.MaxMTU, routers...); err != nil {
		return err
	}
	for _, w := range ways {
		if err := l.gateway.Route(outLink, w); err != nil {
			return err
		}
	}
	// pasta closes other descriptors, and gives up the right to open the keeper's.
	const namespace = "/proc/self/fd/0"
	args := slirpArgs(namespace, ways)
	if l.driver == config.DriverPasta {
		args = pastaArgs(namespace, ways)
	}
	l.processes = append(l.processes, Process{Name: string(l.driver), Await: l.AwaitDriver, Command: func() *exec.Cmd {
		cmd := exec.Command(program, args...)
		cmd.Stdin = l.gateway.Namespace()
		return cmd
	}})
	return nil
}

func openTun() (*os.File, error) {
	tun, err := os.OpenFile("/dev/net/tun", os.O_RDWR, 0)
	if err != nil {
		return nil, fmt.Errorf("pasta and slirp4netns need /dev/net/tun: %w", errors.Unwrap(err))
	}
	return tun, nil
}

func makeTap() error {
	tun, err := openTun()
	if err != nil {
		return err
	}
	defer tun.Close()
	request, err := unix.NewIfreq(outLink)
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI)
	if err = unix.IoctlIfreq(int(tun.Fd()), unix.TUNSETIFF, request); err == nil {
		err = unix.IoctlSetInt(int(tun.Fd()), unix.TUNSETPERSIST, 1)
	}
	if err != nil {
		return fmt.Errorf("make a tap device: %w", err)
	}
	return nil
}

// pastaArgs turn off all that pasta would forward or map by itself.
func pastaArgs(namespace string, ways []transit.Way) []string {
	args := []string{
		"--foreground", "--quiet", "--runas", "0", "--netns-only", "--netns", namespace, "--no-netns-quit",
		"--ns-ifname", outLink, "--mtu", strconv.Itoa(transit.MaxMTU), "--no-map-gw", "--no-dhcp", "--no-dhcpv6", "--no-ra",
		"--tcp-ports", "none", "--udp-ports", "none", "--tcp-ns", "none", "--udp-ns", "none",
		"--netmask", strconv.Itoa(tapBits),
	}
	for _, w := range ways {
		args = append(args, "--address", w.Address.String(), "--gateway", w.Router.String())
	}
	return args
}

func slirpArgs(namespace string, ways []transit.Way) []string {
	args := []string{
		"--mtu", strconv.Itoa(transit.MaxMTU), "--cidr", netip.PrefixFrom(ways[0].Address, tapBits).Masked().String(),
		"--disable-host-loopback", "--disable-dns", "--enable-seccomp", "--netns-type", "path",
	}
	if len(ways) > 1 {
		args = append(args, "--enable-ipv6")
	}
	return append(args, namespace, outLink)
}
