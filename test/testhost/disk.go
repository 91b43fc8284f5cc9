package testhost

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A Disk is an ext4 file system of one user's, which forgets at a power cut
// what was not synced. Only its host sees it, and it ends with that host.
type Disk struct {
	// Path is where it is mounted.
	Path string
	user *User
	// file backs it, in the host's memory.
	file    string
	stacked bool
}

// DiskOptions configure a Disk.
type DiskOptions struct {
	MiB int
	// NoOverlays shows the disk through an overlay, on which none can be stacked.
	NoOverlays bool
}

// AddDisk mounts a new disk on a new folder of the user's home.
func (u *User) AddDisk(ctx context.Context, folder string, opts DiskOptions) (*Disk, error) {
	d := &Disk{Path: u.Path(folder), user: u, file: fmt.Sprintf("/run/disk-%s-%s", u.Name, folder), stacked: opts.NoOverlays}
	if err := d.run(ctx, fmt.Sprintf(`mkdir "$path" "$file.d"; truncate -s %dM "$file"
		mkfs.ext4 -q -m 0 -b 4096 -J size=16 -E lazy_journal_init "$file"`, opts.MiB)); err != nil {
		return nil, err
	}
	if err := d.mount(ctx); err != nil {
		return nil, err
	}
	return d, d.run(ctx, fmt.Sprintf(`chown %d:%d "$path"; sync -f "$path"`, u.UID, u.GID))
}

func (d *Disk) run(ctx context.Context, script string) error {
	_, err := d.user.Host.Root().Run(ctx, "sh", "-ec", "path=$1 file=$2\n"+script, "disk", d.Path, d.file)
	return err
}

// mount turns off ext4's own care for programs that do not sync.
func (d *Disk) mount(ctx context.Context) error {
	show := `mount --no-mtab --bind "$file.d/files" "$path"`
	if d.stacked {
		show = `mount --no-mtab -t overlay -o "lowerdir=$file.d/empty,upperdir=$file.d/files,workdir=$file.d/work" disk "$path"`
	}
	return d.run(ctx, `mount --no-mtab -o loop,noauto_da_alloc,commit=600,noinit_itable,discard "$file" "$file.d"
		mkdir -p "$file.d/files" "$file.d/empty" "$file.d/work"; `+show)
}

// Outside is where the machine finds a path of the disk's host.
func (d *Disk) Outside(path string) string {
	return fmt.Sprintf("/proc/%d/root%s", d.user.Host.init.pid, path)
}

// CutPower stops the user's processes and the disk in one moment, as they are,
// and mounts what the disk then holds.
func (d *Disk) CutPower(ctx context.Context) error {
	// Not killed yet: an overlay that ends syncs the disk below it.
	stopped := map[int]bool{}
	if err := d.signalAll(ctx, syscall.SIGSTOP, func(pid int) bool {
		seen := stopped[pid]
		stopped[pid] = true
		return seen
	}); err != nil {
		return err
	}
	if err := d.shutDown(); err != nil {
		return err
	}
	if err := d.signalAll(ctx, syscall.SIGKILL, func(int) bool { return false }); err != nil {
		return err
	}
	if err := d.run(ctx, `umount --no-mtab -l "$path" "$file.d"`); err != nil {
		return err
	}
	// The file system lives on until the dead processes' namespaces have gone.
	for ; ; time.Sleep(20 * time.Millisecond) {
		if devices, err := d.user.Host.Root().Run(ctx, "losetup", "--associated", d.file); err != nil {
			return err
		} else if strings.TrimSpace(devices) == "" {
			return d.mount(ctx)
		}
	}
}

// signalAll signals the user's processes until each that is left is done with.
func (d *Disk) signalAll(ctx context.Context, sig syscall.Signal, done func(pid int) bool) error {
	for again := true; again; {
		all, err := d.user.Processes()
		if err = errors.Join(err, ctx.Err()); err != nil {
			return err
		}
		again = false
		for _, p := range all {
			if done(p.PID) {
				continue
			}
			again = true
			if err := d.user.Host.Signal(p.PID, sig); err != nil && !errors.Is(err, os.ErrProcessDone) {
				return err
			}
		}
		if sig == syscall.SIGKILL {
			time.Sleep(10 * time.Millisecond)
		}
	}
	return nil
}

// shutDown has ext4 write nothing more, not even its journal, as the kernel's own tests of power cuts do.
func (d *Disk) shutDown() error {
	const request, noLogFlush, loopMajor = 0x8004587d, 2, 7
	dir, err := os.Open(d.Outside(d.file + ".d"))
	if err != nil {
		return err
	}
	defer dir.Close()
	// It must never reach a file system of the machine.
	var below, own unix.Stat_t
	if err := errors.Join(unix.Fstat(int(dir.Fd()), &own), unix.Stat(d.Outside(d.file), &below)); err != nil {
		return err
	} else if unix.Major(own.Dev) != loopMajor || own.Dev == below.Dev {
		return fmt.Errorf("%s is not on the test's disk", dir.Name())
	}
	return os.NewSyscallError("shut the disk down", unix.IoctlSetPointerInt(int(dir.Fd()), request, noLogFlush))
}
