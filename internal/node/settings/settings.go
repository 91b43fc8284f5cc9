// Package settings brings plan.Settings to the node's processes. Init keeps the
// newest in a file, from which a process starts. The keeper tells init of each
// change first, and then each process that follows them.
package settings

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/unixsock"
)

// Store is init's part. It writes the first settings, and then each revision, and
// has apply act on each.
func Store(first plan.Settings, apply func(plan.Settings) error) error {
	return follow(nodefs.Init, func() (plan.Settings, error) { return first, nil }, func(c plan.Change) error {
		data, err := json.Marshal(c.Settings)
		if err != nil || c.Step == plan.Check {
			return err
		}
		return errors.Join(atomicfile.Write(nodefs.Settings, data, 0o600), apply(c.Settings))
	})
}

// Follow has handle apply the newest settings, and then passes it each change for
// the life of the process. The keeper must have the process among its followers.
func Follow(process string, handle func(plan.Change) error) error {
	return follow(process, Load, handle)
}

func follow(process string, first func() (plan.Settings, error), handle func(plan.Change) error) error {
	dir, err := os.Open(nodefs.Sockets)
	if err != nil {
		return err
	}
	defer dir.Close()
	// It listens before it reads, so a change is either in the file or reaches the socket.
	listener, err := unixsock.Listen(dir, nodefs.SettingsSocketName(process))
	if err != nil {
		return err
	}
	s, err := first()
	follower := &plan.Follower{Handle: handle}
	if err == nil {
		if ack := follower.Take(plan.Change{Step: plan.Apply, Settings: s}); ack.Failure != "" {
			err = errors.New(ack.Failure)
		}
	}
	if err != nil {
		listener.Close()
		return err
	}
	go unixsock.Serve(listener, func(conn *net.UnixConn) {
		// Only a process outside the node, as the keeper is, has no PID in it.
		if peer, err := unixsock.Peer(conn); err == nil && peer.Pid == 0 {
			follower.Answer(conn)
		}
	})
	return nil
}

// Load returns the newest settings.
func Load() (s plan.Settings, _ error) {
	data, err := os.ReadFile(nodefs.Settings)
	if err == nil {
		err = json.Unmarshal(data, &s)
	}
	if err != nil {
		return s, fmt.Errorf("read the node's settings: %w", err)
	}
	return s, nil
}
