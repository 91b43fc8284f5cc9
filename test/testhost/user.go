package testhost

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// NoSubIDs is the grant of a user who has only their own ID.
const NoSubIDs = -1

// UserOptions configure an account. The zero value is what useradd makes.
type UserOptions struct {
	// SubIDs is how many subordinate user and group IDs the user is granted:
	// 65536 by default, or NoSubIDs. A network has 67 million to give.
	SubIDs int
	// Home is the home's path below the network's Dir, by default HOST/USER.
	Home string
}

// User is an account on one host.
type User struct {
	Host *Host
	Name string
	// UID and GID are the same on the host and on the machine.
	UID, GID uint32
	// Groups are the supplementary groups of the user's commands.
	Groups []uint32
	// The user is granted SubIDs user and group IDs from FirstSubID.
	FirstSubID, SubIDs uint32
	// Home has the same path on the host and on the machine.
	Home string
	// Env is the whole environment of the user's commands.
	Env []string
}

// Root is the host's root, who is the machine's too: take care.
func (h *Host) Root() *User {
	return &User{Host: h, Name: "root", Home: h.dir, Env: []string{"HOME=" + h.dir, "PATH=" + h.Network.binDir() + ":" + systemPath}}
}

// AddUser makes an account with IDs that no other test has.
func (h *Host) AddUser(name string, opts UserOptions) (*User, error) {
	u := &User{
		Name:   name,
		SubIDs: uint32(max(cmp.Or(opts.SubIDs, 65536), 0)),
		Home:   filepath.Join(h.Network.Dir(), cmp.Or(opts.Home, filepath.Join(h.Name, name))),
	}
	// The gap keeps a mapping that is off by one from working.
	const gap = 1000
	id, err := h.Network.slot.takeIDs(gap + u.SubIDs + gap)
	if err != nil {
		return nil, fmt.Errorf("add user %s: %w", name, err)
	}
	u.UID, u.GID, u.FirstSubID = id, id+1, id+gap
	u.Env = []string{
		"HOME=" + u.Home, "USER=" + name, "LOGNAME=" + name, "SHELL=/bin/sh", "LANG=C.UTF-8",
		"PATH=" + u.Path("bin") + ":" + h.Network.binDir() + ":/usr/bin:/bin",
	}
	if err := os.MkdirAll(filepath.Dir(u.Home), 0o755); err != nil {
		return nil, err
	}
	if err := errors.Join(makeDir(u.Home, 0o700), u.own(u.Home)); err != nil {
		return nil, fmt.Errorf("add user %s: %w", name, err)
	}
	return h.Admit(u)
}

// Admit gives a user of another host the same account here, with the same
// home, as on a site with a shared file system.
func (h *Host) Admit(other *User) (*User, error) {
	u := *other
	u.Host = h
	errs := []error{
		h.appendLine("/etc/passwd", fmt.Sprintf("%s:x:%d:%d::%s:/bin/sh", u.Name, u.UID, u.GID, u.Home)),
		h.appendLine("/etc/group", fmt.Sprintf("%s:x:%d:", u.Name, u.GID)),
	}
	if u.SubIDs > 0 {
		grant := fmt.Sprintf("%s:%d:%d", u.Name, u.FirstSubID, u.SubIDs)
		errs = append(errs, h.appendLine("/etc/subuid", grant), h.appendLine("/etc/subgid", grant))
	}
	return &u, errors.Join(errs...)
}

// Owns reports whether uid is the user's own or one of their subordinate IDs.
func (u *User) Owns(uid uint32) bool {
	return uid == u.UID || uid >= u.FirstSubID && uid-u.FirstSubID < u.SubIDs
}

// Path is the absolute path of a file in the user's home.
func (u *User) Path(name string) string { return filepath.Join(u.Home, name) }

// WriteFile replaces a file in the user's home, and makes the folders above it.
func (u *User) WriteFile(name, content string, mode fs.FileMode) error {
	return u.place(name, func(path string) error { return replaceFile(path, strings.NewReader(content), mode) })
}

// CopyFile copies one of the machine's files into the user's home.
func (u *User) CopyFile(from, name string) error {
	return u.place(name, func(path string) error { return copyFile(from, path, 0o644) })
}

// Install copies one of the machine's programs to ~/bin, which is on PATH.
func (u *User) Install(program, name string) error {
	return u.place(filepath.Join("bin", name), func(path string) error { return copyFile(program, path, 0o755) })
}

func (u *User) place(name string, write func(path string) error) error {
	if !filepath.IsLocal(name) {
		return fmt.Errorf("%s is not a path within the home", name)
	}
	path := u.Path(name)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	errs := []error{write(path)}
	for ; path != u.Home; path = filepath.Dir(path) {
		errs = append(errs, u.own(path))
	}
	return errors.Join(errs...)
}

func (u *User) own(path string) error { return os.Lchown(path, int(u.UID), int(u.GID)) }
