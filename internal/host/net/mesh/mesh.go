// Package mesh is the process that connects a node to the others, through
// WireGuard on one UDP socket of the host. A packet socket on a veth stands in
// for a tun device.
//
// A TCP burst of up to 64 KB is encrypted as one message, which costs a
// fraction of what its segments would. A message that is larger than the path
// allows travels in pieces. So no sender in the cluster has to learn of a
// path's MTU, and only TCP's segments are held to it, so that a path which
// loses datagrams can carry each segment in one.
package mesh

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"runtime"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"
	"golang.zx2c4.com/wireguard/device"

	"kelp/internal/contract/member"
	"kelp/internal/host/net/direct"
	"kelp/internal/host/net/transit"
	"kelp/internal/sys/ready"
	"kelp/internal/sys/wire"
)

// Entry is the argument that makes the kelp program run Main.
const Entry = "internal-mesh"

// Settings are what the keeper tells the process.
type Settings struct {
	Spec transit.Spec
	Mesh member.Mesh
	// Direct goes with Files.Direct.
	Direct direct.Seal
}

// The formats of what the keeper and the process say to each other.
var (
	settingsFormat = wire.Format[Settings]{MaxBytes: 64 << 10}
	StatusFormat   = wire.Format[[]Peer]{MaxBytes: 1 << 20}
)

// Files are what the keeper holds open for one process after another.
type Files struct {
	// UDP is from OpenUDP and Link from OpenLink. Control is the listener for
	// the node, and Status the child's end of a wire.Socketpair.
	UDP, Link, Control, Status *os.File
	// Direct is set if pods may have direct sockets.
	Direct *DirectFiles
}

// Commands returns a function that makes the process's command.
func Commands(s Settings, f Files) func() *exec.Cmd {
	return func() *exec.Cmd {
		cmd := exec.Command("/proc/self/exe", Entry)
		cmd.Args[0] = "kelp"
		cmd.Stdin = settingsFormat.Input(s)
		cmd.ExtraFiles = []*os.File{f.UDP, f.Link, f.Control, f.Status}
		if f.Direct != nil {
			cmd.ExtraFiles = append(cmd.ExtraFiles, f.Direct.Node, f.Direct.Others, f.Direct.Sockets)
		}
		return cmd
	}
}

// Main runs the mesh until ctx ends. The process must then exit.
func Main(ctx context.Context) error {
	notify := ready.Claim().Ready
	s, err := settingsFormat.Read(os.Stdin)
	if err != nil {
		return fmt.Errorf("only kelp up can start the mesh: %w", err)
	}
	cores, lookout := newCores(runtime.GOMAXPROCS(1), runtime.GOMAXPROCS, loadMeter()), newLookout()
	members, err := s.Mesh.Peers.Load()
	if err != nil {
		slog.Warn("the mesh starts with no other nodes, until the cluster names them", "error", err)
	}
	w, err := newBind(3, cores, lookout)
	if err != nil {
		return err
	}
	peers := newPeers(s, w)
	l, err := newLink(4, cores, lookout, s.Spec, peers)
	if err != nil {
		return err
	}
	listener, err := net.FileListener(os.NewFile(5, "control"))
	if err != nil {
		return err
	}
	peers.device = device.NewDevice(l, w, &device.Logger{Verbosef: device.DiscardLogf, Errorf: complainer()})
	if err := errors.Join(peers.device.IpcSet("private_key="+hex.EncodeToString(s.Mesh.PrivateKey[:])), peers.set(members), peers.device.Up()); err != nil {
		return fmt.Errorf("start WireGuard: %w", err)
	}
	if s.Direct != "" {
		if err := peers.serveDirect(DirectFiles{os.NewFile(7, "node"), os.NewFile(8, "others"), os.NewFile(9, "sockets")}); err != nil {
			return err
		}
	}
	slog.Info("the mesh is serving", "endpoint", s.Mesh.Endpoint)
	notify()

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return peers.tend(ctx) })
	group.Go(func() error { return serveNode(ctx, listener, peers.exchange) })
	group.Go(func() error {
		return wire.Serve(ctx, os.NewFile(6, "status"), func(conn io.ReadWriter) {
			_ = StatusFormat.Write(conn, peers.status()) // The keeper may have stopped waiting.
		})
	})
	group.Go(func() error {
		select {
		case <-ctx.Done():
			return nil
		case <-peers.device.Wait():
			return errors.New("WireGuard has stopped")
		}
	})
	return group.Wait()
}

// complainer logs errors that may come again and again.
func complainer() func(string, ...any) {
	rarely := rate.Sometimes{Interval: time.Minute}
	return func(format string, args ...any) {
		rarely.Do(func() { slog.Warn("mesh: " + fmt.Sprintf(format, args...)) })
	}
}
