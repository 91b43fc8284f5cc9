package hostfiles

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/atomicfile"
)

// SharedVolumes is the folder that has the volumes in a storage.sharedFolder.
func SharedVolumes(folder string) string { return filepath.Join(folder, "kelp-volumes", "volumes") }

var isFolderID = regexp.MustCompile(`^[a-z0-9]{26}$`).MatchString

// SharedFolder prepares a storage.sharedFolder. It returns the mount of its volumes,
// and an ID that is the same on all hosts that really share the folder.
func SharedFolder(folder string) (_ config.Mount, id string, _ error) {
	m := config.Mount{Host: SharedVolumes(folder), Node: nodefs.SharedVolumes}
	// It is not made: it may be on a file system that is not mounted.
	if _, err := os.Stat(folder); err != nil {
		return m, "", err
	}
	// A volume is open to any user of a pod, so this folder keeps the host's other users out.
	if err := atomicfile.MkdirAll(m.Host, 0o700); err != nil {
		return m, "", err
	}
	// A link is made whole or not at all, and by one host only.
	link := filepath.Join(filepath.Dir(m.Host), "id")
	err := os.Symlink(strings.ToLower(rand.Text()), link)
	if err == nil {
		err = atomicfile.SyncDir(filepath.Dir(link))
	}
	if err == nil || errors.Is(err, fs.ErrExist) {
		id, err = os.Readlink(link)
	}
	if err == nil && !isFolderID(id) {
		err = fmt.Errorf("kelp did not make %s; name another folder", link)
	}
	return m, id, err
}
