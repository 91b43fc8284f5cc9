package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"kelp/internal/host/connect"
	"kelp/internal/host/net/inbound"
	"kelp/internal/host/proxy"
	"kelp/internal/host/state"
)

func (a *app) proxy() *cobra.Command {
	var o connect.Options
	var port uint16
	cmd := &cobra.Command{
		Use:   "proxy",
		Short: "Run an HTTP and SOCKS5 proxy into the cluster",
		Long: `Run an HTTP and SOCKS5 proxy into the cluster, on one port of localhost, until
you interrupt it. Only you can use it. Its clients reach what kelp connect does.`,
		Example: `  kelp proxy
  curl --proxy localhost:1080 http://web.default`,
		Args: cobra.NoArgs,
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error { return a.runProxy(ctx, c, o, port) }),
	}
	addIdentityFlags(cmd, &o.Request)
	cmd.Flags().Uint16VarP(&port, "port", "p", 1080, "listen at this `port`")
	return cmd
}

// runProxy opens the host's sockets, and then runs kelp again on the cluster's network, where serveProxy takes them over.
func (a *app) runProxy(ctx context.Context, c state.Cluster, o connect.Options, port uint16) error {
	if port == 0 {
		return usagef("--port: want a number from 1 to 65535")
	}
	self, err := os.Open("/proc/self/exe")
	if err != nil {
		return err
	}
	defer self.Close()
	owners, err := inbound.OwnersSocket()
	if err != nil {
		return err
	}
	defer owners.Close()
	listeners, err := inbound.NewOwners(owners).ListenLocalhost(port)
	if errors.Is(err, syscall.EADDRINUSE) {
		return fmt.Errorf("port %d is in use; choose another with --port", port)
	} else if err != nil {
		return fmt.Errorf("--port: %w", err)
	}
	network, err := a.openNetwork(ctx, c, o)
	if err != nil {
		return err
	}
	files := []syscall.Conn{self, owners}
	for _, l := range listeners {
		defer l.Close()
		files = append(files, l.(syscall.Conn))
	}
	fds, err := inherit(files)
	if err != nil {
		return err
	}
	return network.Exec("/proc/self/fd/"+fds[0], append([]string{proxy.Entry}, fds[1:]...), os.Environ())
}

// inherit keeps files open in the program that this process becomes, and returns their numbers.
func inherit(files []syscall.Conn) (fds []string, _ error) {
	for _, f := range files {
		raw, err := f.SyscallConn()
		if err != nil {
			return nil, err
		}
		controlErr := raw.Control(func(fd uintptr) {
			fds = append(fds, fmt.Sprint(fd))
			_, err = unix.FcntlInt(fd, unix.F_SETFD, 0)
		})
		if err := errors.Join(controlErr, err); err != nil {
			return nil, err
		}
	}
	return fds, nil
}

// serveProxy is given the descriptors of an inbound.OwnersSocket and of the listeners.
func serveProxy(fds []string, messages io.Writer) error {
	var owners *inbound.Owners
	var listeners []net.Listener
	for _, text := range fds {
		fd, _ := strconv.Atoi(text)
		if file := os.NewFile(uintptr(fd), "socket"); owners == nil {
			owners = inbound.NewOwners(file, uint32(os.Geteuid()))
		} else if l, err := net.FileListener(file); err == nil {
			defer file.Close()
			listeners = append(listeners, owners.Guard(l.(*net.TCPListener)))
		}
	}
	if len(listeners) == 0 {
		return errors.New("this command is started by kelp proxy")
	}
	return daemon("kelp-proxy", func(signalled context.Context) error {
		ctx, err := connect.WhileConnected(signalled)
		if err == nil {
			printf(messages, "The HTTP and SOCKS5 proxy listens at %s. Ctrl-C ends it.\n", listeners[0].Addr())
			err = proxy.Serve(ctx, listeners)
		}
		if signalled.Err() != nil {
			return nil
		}
		return fmt.Errorf("kelp: %w", err)
	})
}
