// Package asroot lets the host's root use kelp, with no process of a cluster being
// root's. Root's kelp runs each command again as an ordinary account, and hands
// over only what the command line names. It trusts nothing that comes back, and
// opens nothing in the account's folder.
package asroot

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"slices"

	"github.com/moby/sys/user"

	"kelp/internal/host/probe"
	"kelp/internal/sys/lockfile"
)

// The account that runs root's clusters.
const (
	Name = "kelp"
	Home = "/var/lib/kelp"
)

// ErrNoAccount says that root has not used kelp on this host yet.
var ErrNoAccount = errors.New("there is no account " + Name)

// Account is that account on this host.
type Account struct{ UID, GID int }

// CheckSudo fails if the caller has an ordinary account of their own.
func CheckSudo() error {
	if id := os.Getenv("SUDO_UID"); id != "" && id != "0" {
		return fmt.Errorf("kelp needs no root, so leave out sudo and run it as %s; for a cluster of root's own, unset SUDO_UID", os.Getenv("SUDO_USER"))
	}
	return nil
}

// Find looks the account up.
func Find() (Account, error) {
	entry, err := user.LookupUser(Name)
	switch {
	case errors.Is(err, user.ErrNoPasswdEntries):
		return Account{}, ErrNoAccount
	case err != nil:
		return Account{}, fmt.Errorf("look up the account %s: %w", Name, err)
	case entry.Home != Home || entry.Uid == 0 || entry.Gid == 0:
		return Account{}, fmt.Errorf("root's clusters run as the account %s, and this host's account of that name is not kelp's own, with the home %s; run kelp as an ordinary user", Name, Home)
	}
	return Account{entry.Uid, entry.Gid}, nil
}

// Ensure makes the account, its subordinate IDs and its home, as far as they are missing.
func Ensure(ctx context.Context) (Account, error) {
	lock, err := lockfile.Wait(ctx, "/run/kelp-account.lock", lockfile.Exclusive)
	if err != nil {
		return Account{}, err
	}
	defer lock.Close()
	a, err := Find()
	if errors.Is(err, ErrNoAccount) {
		if err = administer(ctx, "useradd", "--system", "--user-group", "--no-log-init", "--no-create-home",
			"--home-dir", Home, "--shell", "/usr/sbin/nologin", "--comment", "runs the kelp clusters of root", Name); err == nil {
			a, err = Find()
		}
	}
	// The home comes last, and so shows that the rest is done. A grant that root removes stays removed.
	if _, absent := os.Lstat(Home); err == nil && absent != nil {
		if err = grantIDs(ctx); err == nil {
			err = a.MakeFolder(Home)
		}
	}
	if err != nil {
		return a, fmt.Errorf("kelp runs no cluster as root, and cannot set up an account for it: %w", err)
	}
	return a, nil
}

// MakeFolder makes a folder for the account. One that exists is left as it is.
func (a Account) MakeFolder(path string) error {
	if err := os.Mkdir(path, 0o700); errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	return os.Lchown(path, a.UID, a.GID)
}

func grantIDs(ctx context.Context) error {
	var held []user.SubID
	for _, file := range []string{"/etc/subuid", "/etc/subgid"} {
		// usermod refuses a host that lacks them.
		f, err := os.OpenFile(file, os.O_RDONLY|os.O_CREATE, 0o644)
		if err != nil {
			return err
		}
		lines, _ := user.ParseSubID(f)
		held = append(held, lines...)
		f.Close()
	}
	free, ok := probe.FreeGrant(ctx)
	// With no grant, the cluster says what a single ID costs.
	if !ok || slices.ContainsFunc(held, func(s user.SubID) bool { return s.Name == Name }) {
		return nil
	}
	ids := fmt.Sprintf("%d-%d", free.Start, free.Start+free.Count-1)
	return administer(ctx, "usermod", "--add-subuids", ids, "--add-subgids", ids, Name)
}

func administer(ctx context.Context, program string, args ...string) error {
	if _, err := exec.LookPath("/usr/sbin/" + program); err == nil {
		program = "/usr/sbin/" + program // After a plain su, that folder is not on the PATH.
	}
	switch out, err := exec.CommandContext(ctx, program, args...).CombinedOutput(); {
	case errors.Is(err, exec.ErrNotFound):
		return fmt.Errorf("there is no %s; install the package passwd or shadow, or run kelp as an ordinary user", program)
	case err != nil:
		return fmt.Errorf("%s: %w: %s", program, err, bytes.TrimSpace(out))
	}
	return nil
}
