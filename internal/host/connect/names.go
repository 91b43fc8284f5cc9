package connect

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
	"kelp/internal/host/net/resolvconf"
	"kelp/internal/sys/mount"
)

const (
	nsswitch = "/etc/nsswitch.conf"
	// nscd would answer the C library from the host's network, whatever nsswitch says.
	nscd = "/var/run/nscd/socket"
)

// resolver makes the program's C library ask the cluster's DNS server, by covering the
// host's files in the program's mount namespace.
type resolver struct {
	server    netip.Addr
	namespace string
	// covers has what was last put over each path. The kernel lifts a cover when the host replaces its file.
	covers map[string]os.FileInfo
}

// resolvConf is a pod's.
func (r *resolver) resolvConf(host string) string {
	services := "svc." + nodefs.ClusterDomain
	search := append([]string{r.namespace + "." + services, services, nodefs.ClusterDomain}, resolvconf.Parse(host).Search...)
	return fmt.Sprintf("search %s\nnameserver %s\noptions ndots:5\n", strings.Join(search, " "), r.server)
}

// withPlainDNS takes out the sources of host names that would come before DNS, or use the host's
// network: systemd-resolved, and Avahi, which claims every name that ends in .local.
func withPlainDNS(nsswitch string) string {
	var text strings.Builder
	hosts := "hosts: files dns"
	for line := range strings.Lines(nsswitch) {
		if database, sources, _ := strings.Cut(line, ":"); strings.TrimSpace(database) != "hosts" {
			text.WriteString(strings.TrimSuffix(line, "\n") + "\n")
		} else if slices.Contains(strings.Fields(sources), "myhostname") {
			hosts += " myhostname"
		}
	}
	return text.String() + hosts + "\n"
}

// cover covers each file that is not covered.
func (r *resolver) cover() error {
	if _, err := os.Stat(resolvconf.Path); err != nil {
		return fmt.Errorf("the program can be given the cluster's DNS only in place of the host's: %w", err)
	}
	texts := map[string]string{}
	for path, change := range map[string]func(string) string{resolvconf.Path: r.resolvConf, nsswitch: withPlainDNS, nscd: func(string) string { return "" }} {
		if info, err := os.Stat(path); err == nil && !os.SameFile(info, r.covers[path]) {
			host, _ := os.ReadFile(path) // The program could not read it either.
			texts[path] = change(string(host))
		}
	}
	if len(texts) == 0 {
		return nil
	}
	// No program needs this folder in the moment for which it is hidden, and every kernel has it.
	const scratch = "/proc/driver"
	if err := mount.New("tmpfs", scratch, unix.MS_NOSUID|unix.MS_NODEV, "size=1m"); err != nil {
		return err
	}
	var errs []error
	for path, text := range texts {
		file := filepath.Join(scratch, filepath.Base(path))
		err := os.WriteFile(file, []byte(text), 0o444)
		if err == nil {
			err = errors.Join(os.Chmod(file, 0o444), unix.Mount(file, path, "", unix.MS_BIND, ""))
		}
		if err == nil {
			r.covers[path], err = os.Stat(file)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("cover %s: %w", path, err))
		}
	}
	return errors.Join(append(errs, unix.Unmount(scratch, unix.MNT_DETACH))...)
}
