package gvisor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// dataLink is the kubelet's link to the folder with a volume's present files.
const dataLink = "..data"

// mirror updates to from from, by the steps that the kubelet takes, since those
// are the events that programs wait for. A watch in gVisor sees only changes that
// are made in the same sandbox.
func mirror(from, to string) error {
	now, err := os.Readlink(filepath.Join(from, dataLink))
	if last, _ := os.Readlink(filepath.Join(to, dataLink)); err != nil || now == last {
		return err
	}
	// In a pod with a block, new files get their owners in a moment, this folder last.
	top, topErr := os.Stat(from)
	data, err := os.Stat(filepath.Join(from, now))
	if err := errors.Join(topErr, err); err != nil {
		return err
	} else if owner(data).Uid != owner(top).Uid {
		return fmt.Errorf("%s is not the pod's yet", now)
	}
	draft := filepath.Join(to, dataLink+"_tmp")
	if err := errors.Join(os.RemoveAll(filepath.Join(to, now)), os.RemoveAll(draft)); err != nil {
		return err
	}
	if err := copyTree(filepath.Join(from, now), filepath.Join(to, now)); err != nil {
		return err
	}
	if err := errors.Join(copyOwner(top, to), os.Symlink(now, draft), os.Rename(draft, filepath.Join(to, dataLink))); err != nil {
		return err
	}
	return relink(to, now)
}

// relink gives each name in the folder now a link in dir, and removes the links
// and folders of earlier versions.
func relink(dir, now string) error {
	wanted, err := os.ReadDir(filepath.Join(dir, now))
	for _, entry := range wanted {
		if failed := os.Symlink(filepath.Join(dataLink, entry.Name()), filepath.Join(dir, entry.Name())); !errors.Is(failed, fs.ErrExist) {
			err = errors.Join(err, failed)
		}
	}
	present, failed := os.ReadDir(dir)
	for _, entry := range present {
		name := entry.Name()
		// Anything else is a mount point that a container needs.
		_, missing := os.Stat(filepath.Join(dir, name))
		if (entry.IsDir() && strings.HasPrefix(name, "..") && name != now) || errors.Is(missing, fs.ErrNotExist) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, name)))
		}
	}
	return errors.Join(err, failed)
}

func copyTree(from, to string) error {
	if err := os.CopyFS(to, os.DirFS(from)); err != nil {
		return err
	}
	return fs.WalkDir(os.DirFS(from), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		return copyOwner(info, filepath.Join(to, name))
	})
}

// copyOwner gives path the owner, group and mode in info.
func copyOwner(info fs.FileInfo, path string) error {
	return errors.Join(os.Chown(path, int(owner(info).Uid), int(owner(info).Gid)), os.Chmod(path, info.Mode()))
}

func owner(info fs.FileInfo) *syscall.Stat_t { return info.Sys().(*syscall.Stat_t) }
