// Package systemd talks to the user's own service manager, systemd --user, and
// writes units for it. kelp works without one.
package systemd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"time"

	sd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"

	"kelp/internal/sys/unixsock"
)

// answerTime bounds the first exchange with a manager that may be stuck.
const answerTime = time.Minute

// ErrAbsent means that the user has no manager within reach.
var ErrAbsent = errors.New("no systemd runs for your user")

// Manager is a connection to the user's systemd.
type Manager struct{ conn *sd.Conn }

// Connect finds the manager on the user's bus or, on a host that has no such
// bus, on its private socket.
func Connect(ctx context.Context) (*Manager, error) {
	dir := cmp.Or(os.Getenv("XDG_RUNTIME_DIR"), "/run/user/"+strconv.Itoa(os.Getuid()))
	private := filepath.Join(dir, "systemd", "private")
	if _, err := os.Stat(private); err != nil {
		return nil, ErrAbsent
	}
	conn, err := sd.NewConnection(func() (*dbus.Conn, error) { return dial(ctx, filepath.Join(dir, "bus"), true) })
	if err != nil {
		conn, err = sd.NewConnection(func() (*dbus.Conn, error) { return dial(ctx, private, false) })
	}
	if err != nil {
		return nil, fmt.Errorf("%w (%w)", ErrAbsent, err)
	}
	return &Manager{conn}, nil
}

func dial(ctx context.Context, path string, isBus bool) (*dbus.Conn, error) {
	socket, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: path, Net: "unix"})
	if err != nil {
		return nil, err
	}
	// A container may be given its host's socket. There, kelp's PIDs and paths
	// would name other things.
	if peer, err := unixsock.Peer(socket); err != nil || peer.Pid == 0 || int(peer.Uid) != os.Getuid() {
		socket.Close()
		return nil, fmt.Errorf("%s belongs to another user, or lies outside this container", path)
	}
	_ = socket.SetDeadline(time.Now().Add(answerTime))
	conn, err := dbus.NewConn(socket, dbus.WithContext(ctx))
	if err == nil {
		err = conn.Auth([]dbus.Auth{dbus.AuthExternal(strconv.Itoa(os.Getuid()))})
	}
	if err == nil && isBus {
		err = conn.Hello()
	}
	if err == nil {
		err = ping(ctx, conn)
	}
	if err != nil {
		socket.Close()
		return nil, err
	}
	return conn, socket.SetDeadline(time.Time{})
}

// ping waits for an answer from the manager. Some versions overlook a call that
// arrives together with the end of the handshake until the next one comes.
func ping(ctx context.Context, conn *dbus.Conn) error {
	manager := conn.Object("org.freedesktop.systemd1", "/org/freedesktop/systemd1")
	for {
		try, cancel := context.WithTimeout(ctx, 250*time.Millisecond)
		call := manager.GoWithContext(ctx, "org.freedesktop.DBus.Peer.Ping", dbus.FlagNoAutoStart, nil)
		select {
		case <-call.Done:
			cancel()
			return call.Err
		case <-try.Done():
			cancel()
		}
	}
}

// Close ends the connection.
func (m *Manager) Close() { m.conn.Close() }

// StartScope moves a process into a new scope whose cgroup is delegated. The
// scope goes away with its last process.
func (m *Manager) StartScope(ctx context.Context, name, description string, pid int) error {
	return await(ctx, name, func(done chan<- string) (int, error) {
		return m.conn.StartTransientUnitContext(ctx, name, "fail", []sd.Property{
			sd.PropDescription(description),
			sd.PropPids(uint32(pid)),
			{Name: "Delegate", Value: dbus.MakeVariant(true)},
			{Name: "TasksMax", Value: dbus.MakeVariant(^uint64(0))},
			{Name: "CollectMode", Value: dbus.MakeVariant("inactive-or-failed")},
		}, done)
	})
}

// Delegates reports whether the manager leaves the cgroups below a service or a
// scope to the unit's own processes.
func (m *Manager) Delegates(ctx context.Context, unit string) bool {
	kind := map[string]string{".service": "Service", ".scope": "Scope"}[filepath.Ext(unit)]
	p, err := m.conn.GetUnitTypePropertyContext(ctx, unit, kind, "Delegate")
	return err == nil && p.Value.Value() == true
}

// Active reports whether a unit runs, or is being started.
func (m *Manager) Active(ctx context.Context, unit string) bool {
	state := m.state(ctx, unit)
	return state == "active" || state == "activating"
}

// Starting reports whether a unit is not ready yet, or waits to be restarted.
func (m *Manager) Starting(ctx context.Context, unit string) bool {
	return m.state(ctx, unit) == "activating"
}

func (m *Manager) state(ctx context.Context, unit string) any {
	p, err := m.conn.GetUnitPropertyContext(ctx, unit, "ActiveState")
	if err != nil {
		return nil
	}
	return p.Value.Value()
}

// Start starts a unit, and waits until it is ready.
func (m *Manager) Start(ctx context.Context, unit string) error {
	return await(ctx, unit, func(done chan<- string) (int, error) { return m.conn.StartUnitContext(ctx, unit, "replace", done) })
}

// Stop stops a unit, waits until it has, and forgets that it may have failed.
func (m *Manager) Stop(ctx context.Context, unit string) error {
	err := await(ctx, unit, func(done chan<- string) (int, error) { return m.conn.StopUnitContext(ctx, unit, "replace", done) })
	if refusal, ok := errors.AsType[dbus.Error](err); ok && refusal.Name == "org.freedesktop.systemd1.NoSuchUnit" {
		return nil
	}
	_ = m.conn.ResetFailedUnitContext(ctx, unit) // It is not loaded unless it failed.
	return err
}

// Reload makes the manager read the unit files again.
func (m *Manager) Reload(ctx context.Context) error { return m.conn.ReloadContext(ctx) }

// await queues a job and waits for its end.
func await(ctx context.Context, unit string, queue func(done chan<- string) (int, error)) error {
	done := make(chan string, 1)
	if _, err := queue(done); err != nil {
		return fmt.Errorf("systemd: %s: %w", unit, err)
	}
	select {
	case <-ctx.Done():
		return fmt.Errorf("systemd: %s: %w", unit, context.Cause(ctx))
	case result := <-done:
		if result != "done" {
			return fmt.Errorf("systemd: the job for %s ended as %q", unit, result)
		}
		return nil
	}
}

// Lingers reports whether the user's manager runs from boot on. Otherwise it
// stops, with all its units, at the user's last logout.
func Lingers(user string) bool {
	_, err := os.Stat(filepath.Join("/var/lib/systemd/linger", user))
	return user != "" && err == nil
}
