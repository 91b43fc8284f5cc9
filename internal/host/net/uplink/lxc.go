package uplink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/insomniacslk/dhcp/dhcpv4"
	"github.com/insomniacslk/dhcp/dhcpv4/nclient4"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/config"
	"kelp/internal/host/net/transit"
	"kelp/internal/sys/wire"
)

const (
	defaultBridge = "lxcbr0"
	dhcpTimeout   = 30 * time.Second
	// minRenewal spaces the renewals of a very short or a failed lease.
	minRenewal = 10 * time.Second
)

// bridgeCall names a thread whose namespace is to be linked. The reply is what went wrong, if anything.
var bridgeCall = wire.Call[int, string]{Request: wire.Format[int]{MaxBytes: 32}, Reply: wire.Format[string]{MaxBytes: 64 << 10}}

// Outside returns the file for Options.Outside. The process that starts the
// keeper calls it, and must live until Connect returns: lxc-user-nic is setuid,
// which has no effect in the keeper's user namespace.
func Outside(settings config.Network) (*os.File, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	go func() {
		keeper := os.NewFile(uintptr(fds[0]), "keeper")
		defer keeper.Close()
		if settings.Driver != config.DriverLXCUserNIC {
			return
		}
		// If this fails the keeper has ended.
		_ = bridgeCall.Answer(keeper, func(thread int) (string, error) {
			if err := runLXCUserNIC(thread, bridge(settings)); err != nil {
				return err.Error(), nil
			}
			return "", nil
		})
	}()
	return os.NewFile(uintptr(fds[1]), "outside"), nil
}

func bridge(settings config.Network) string { return cmp.Or(settings.Bridge, defaultBridge) }

// runLXCUserNIC links the namespace of a thread to a bridge. The link and its
// place in the user's quota go with the namespace.
func runLXCUserNIC(thread int, bridge string) error {
	program, err := exec.LookPath("lxc-user-nic")
	for _, dir := range []string{"/usr/libexec/lxc", "/usr/lib/*/lxc", "/usr/lib/lxc"} {
		if found, _ := filepath.Glob(dir + "/lxc-user-nic"); err != nil && len(found) > 0 {
			program, err = found[0], nil
		}
	}
	if err != nil {
		return errors.New("lxc-user-nic is not installed; install LXC, or choose another driver")
	}
	if out, err := exec.Command(program, "create", "/dev/null", "kelp", strconv.Itoa(thread), "veth", bridge, outLink).CombinedOutput(); err != nil {
		return fmt.Errorf("%s (%w); the bridge %s must exist, and /etc/lxc/lxc-usernet needs a line such as: USER veth %[3]s 4",
			strings.Join(strings.Fields(string(out)), " "), err, bridge)
	}
	return nil
}

func (l *Link) attachBridge(ctx context.Context, o Options) error {
	if failure, err := bridgeCall.Do(ctx, o.Outside, l.gateway.ID()); err != nil {
		return fmt.Errorf("have kelp up run lxc-user-nic: %w", err)
	} else if failure != "" {
		return errors.New(failure)
	}
	if err := l.gateway.Forward(outLink, 0); err != nil {
		return err
	}
	way, lasts, err := l.lease(ctx, transit.Way{})
	if err != nil {
		return fmt.Errorf("get an address on %s: %w; it needs a DHCP server, as lxc-net runs", bridge(o.Plan.Config.Network), err)
	}
	ctx, l.stopRenewing = context.WithCancel(context.WithoutCancel(ctx))
	l.renewing.Go(func() { l.keepLease(ctx, way, lasts) })
	l.notes = append(l.notes, "with lxc-user-nic the cluster reaches no IPv6 address outside itself")
	return nil
}

func (l *Link) keepLease(ctx context.Context, way transit.Way, lasts time.Duration) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(max(lasts/2, minRenewal)):
		}
		if next, nextLasts, err := l.lease(ctx, way); err == nil {
			way, lasts = next, nextLasts
		} else if ctx.Err() == nil {
			slog.Warn("cannot renew the address on the bridge", "error", err)
			lasts /= 2
		}
	}
}

// lease asks for an address, the old one if there is one, and starts to use it.
func (l *Link) lease(ctx context.Context, old transit.Way) (way transit.Way, lasts time.Duration, err error) {
	// The client's socket reads all of the link's traffic, so it is not kept.
	var client *nclient4.Client
	err = l.gateway.Do(func() (err error) {
		client, err = nclient4.New(outLink, nclient4.WithTimeout(time.Second), nclient4.WithRetry(5))
		return err
	})
	if err != nil {
		return way, 0, err
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(ctx, dhcpTimeout)
	defer cancel()
	offer, err := client.DiscoverOffer(ctx, func(m *dhcpv4.DHCPv4) {
		if old.Address.IsValid() {
			m.UpdateOption(dhcpv4.OptRequestedIPAddress(old.Address.AsSlice()))
		}
	})
	if err != nil {
		return way, 0, err
	}
	lease, err := client.RequestFromOffer(ctx, offer)
	if err != nil {
		return way, 0, err
	}
	way.Address, _ = netip.AddrFromSlice(lease.ACK.YourIPAddr.To4())
	if routers := lease.ACK.Router(); len(routers) > 0 {
		way.Router, _ = netip.AddrFromSlice(routers[0].To4())
	}
	if !way.Address.IsValid() || !way.Router.IsValid() {
		return way, 0, errors.New("the lease lacks an address or a router")
	}
	if way != old {
		err = l.gateway.Route(outLink, way)
	}
	return way, lease.ACK.IPAddressLeaseTime(time.Hour), err
}
