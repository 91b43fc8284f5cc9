package keeper

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/host/payload"
	"kelp/internal/host/state"
	"kelp/internal/sys/lockfile"
	"kelp/internal/sys/unixsock"
)

const (
	// mendEvery bounds how long damage lasts that no event tells of, such as the
	// work of a cleaner on another host.
	mendEvery = 30 * time.Second
	mendTime  = time.Minute
)

// folder is the keeper's hold on the files of a running node, which a cleaner
// of old files may remove at any time.
type folder struct {
	sync.Mutex
	lock *state.Lock
	// node and programs are pinned. The node has the latter mounted.
	node, programs *os.File
	// sockets has the listeners by name.
	sockets  map[string]*net.UnixListener
	released bool
}

// holdFolder takes over from the command that started the keeper.
func (k *keeper) holdFolder() (err error) {
	f, node := &k.folder, k.launch.Cluster.Node()
	if f.lock, err = node.InheritLock(os.NewFile(fdLock, node.Lock())); err != nil {
		return err
	}
	if f.node, err = lockfile.Pin(string(node)); err != nil {
		return err
	}
	if f.programs, err = lockfile.Pin(k.launch.Payload); err != nil {
		return err
	}
	f.Lock()
	defer f.Unlock()
	f.sockets = map[string]*net.UnixListener{}
	return k.mendSockets()
}

// releaseFolder is the keeper's last act. The kernel frees the lock itself.
func (k *keeper) releaseFolder() {
	k.folder.Lock()
	defer k.folder.Unlock()
	if k.folder.released = true; k.folder.lock != nil {
		k.folder.lock.Unclaim()
	}
}

// keepMending mends the folder at once after a change, where it can watch for one.
func (k *keeper) keepMending(ctx context.Context) {
	changed := watch(k.launch.Cluster)
	tick := time.NewTicker(mendEvery)
	defer tick.Stop()
	for wake, last := changed, ""; ; {
		select {
		case <-ctx.Done():
			return
		case <-wake:
		case <-tick.C:
			go k.followHost()
		}
		if err := k.mend(); err == nil {
			wake, last = changed, ""
		} else if wake = nil; err.Error() != last { // The failed attempt is a change itself.
			last = err.Error()
			k.log.Print(err)
		}
	}
}

// watch signals when a file that the keeper can mend may be damaged. Without a
// free inotify instance it never does.
func watch(c state.Cluster) <-chan struct{} {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil
	}
	_, _ = unix.InotifyAddWatch(fd, c.Dir(), unix.IN_DELETE|unix.IN_MOVE_SELF|unix.IN_CLOSE_WRITE)
	// Not for writes, since each command that waits opens the lock to write.
	_, _ = unix.InotifyAddWatch(fd, string(c.Node()), unix.IN_DELETE|unix.IN_MOVE_SELF)
	changed := make(chan struct{})
	go func() {
		for events, buf := os.NewFile(uintptr(fd), "inotify"), make([]byte, 4096); ; changed <- struct{}{} {
			if _, err := events.Read(buf); err != nil {
				return
			}
		}
	}()
	return changed
}

// mend puts back what the keeper can, and returns what it cannot.
func (k *keeper) mend() error {
	k.folder.Lock()
	defer k.folder.Unlock()
	if k.folder.released {
		return nil
	}
	node := k.launch.Cluster.Node()
	if _, err := os.Stat(node.Data()); errors.Is(err, fs.ErrNotExist) || replaced(k.folder.node) {
		// No command could find the node any more, so none could stop it.
		k.end(errStop)
		return fmt.Errorf("%s was moved or removed, so the node stops", node.Data())
	}
	if rival := k.folder.lock.Reclaim(); rival != "" {
		k.end(errKill)
		return fmt.Errorf("the host %s has taken %s, so the node stops here", rival, node)
	}
	ctx, cancel := context.WithTimeout(context.Background(), mendTime)
	defer cancel()
	return errors.Join(k.mendLock(ctx), k.mendSockets(), k.mendRecord(), k.mendKubeconfig(ctx), k.mendPrograms(ctx, false))
}

// replaced reports whether the name by which f was opened no longer leads to it.
func replaced(f *os.File) bool {
	open, err := f.Stat()
	named, nameErr := os.Stat(f.Name())
	return errors.Is(nameErr, fs.ErrNotExist) || err == nil && nameErr == nil && !os.SameFile(open, named)
}

func (k *keeper) mendLock(ctx context.Context) error {
	node, lock := k.launch.Cluster.Node(), k.folder.lock.File
	if replaced(lock) {
		// A command that holds the new file lets go when it sees the pin.
		again, err := lockfile.Wait(ctx, node.Lock(), lockfile.Exclusive)
		if err != nil {
			return fmt.Errorf("take %s again: %w", node.Lock(), err)
		}
		defer again.Close()
		if err := unix.Dup3(int(again.Fd()), fdLock, unix.O_CLOEXEC); err != nil {
			return err
		}
		k.log.Printf("%s was removed, and is taken again", node.Lock())
	}
	if readHolder(node).PID != os.Getpid() {
		recordHolder(lock, os.Getpid())
	}
	return nil
}

// mendSockets makes those that are not yet there, or no longer.
func (k *keeper) mendSockets() error {
	dir, err := os.Open(string(k.launch.Cluster.Node()))
	if err != nil {
		return err
	}
	defer dir.Close()
	for name, answer := range map[string]func(*net.UnixConn){state.ControlSocket: k.answerControl, state.BuilderSocket: k.answerBuilder} {
		if old, path := k.folder.sockets[name], filepath.Join(dir.Name(), name); old != nil {
			if info, err := os.Lstat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
				continue
			}
			k.log.Printf("%s was removed, and is made again", path)
			old.Close()
		}
		listener, err := unixsock.Listen(dir, name)
		if err != nil {
			return err
		}
		k.folder.sockets[name] = listener
		go unixsock.Serve(listener, answer)
	}
	return nil
}

func (k *keeper) mendRecord() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if _, err := k.launch.Cluster.Load(); !errors.Is(err, state.ErrDamaged) {
		return nil
	}
	k.log.Print("the cluster's record was damaged, and is written again")
	return k.launch.Cluster.Save(&k.launch.Record)
}

func (k *keeper) mendPrograms(ctx context.Context, withBuilder bool) error {
	if replaced(k.folder.programs) {
		// The node's mount of it cannot be exchanged for another.
		return fmt.Errorf("%s, from which the node runs its programs, was removed, so no pod can start; kelp down and kelp up put it back", k.launch.Payload)
	}
	archive, err := payload.OpenOwn()
	if err != nil {
		return err
	}
	defer archive.Close()
	archive.WithBuilder = withBuilder
	return archive.Mend(ctx, k.launch.Payload, func() {
		if !withBuilder {
			k.log.Printf("files of %s were damaged, and are unpacked again", k.launch.Payload)
		}
	})
}
