package asroot

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"kelp/internal/contract/config"
	"kelp/internal/sys/atomicfile"
)

// Shares are what root has let one cluster have. Root keeps its own list, since
// the cluster's record is the account's and could name any of root's files.
type Shares struct {
	// Mounts are as in the cluster's settings, and Files are the others that those name.
	Mounts []config.Mount `json:"mounts,omitempty"`
	Files  []string       `json:"files,omitempty"`
	Logins bool           `json:"logins,omitempty"`
}

// SharesOf returns what a config asks for.
func SharesOf(cfg config.Config) Shares {
	s := Shares{Mounts: cfg.Mounts, Files: slices.Concat(cfg.CDI.SpecDirs, cfg.Manifests), Logins: cfg.Images.HostCredentials}
	for _, folder := range []string{cfg.Storage.SharedFolder, cfg.Snapshots.Folder} {
		if folder != "" {
			s.Files = append(s.Files, folder)
		}
	}
	for _, registry := range cfg.Images.Registries {
		if registry.CA != "" {
			s.Files = append(s.Files, registry.CA)
		}
	}
	return s
}

// Paths are all that the cluster needs to reach.
func (s Shares) Paths() []string {
	paths := slices.Clone(s.Files)
	for _, m := range s.Mounts {
		paths = append(paths, m.Host)
	}
	return paths
}

// LoadShares reads the list from a file of root's, which need not exist.
func LoadShares(file string) (s Shares, _ error) {
	data, err := os.ReadFile(file)
	if err == nil {
		err = json.Unmarshal(data, &s)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return s, fmt.Errorf("read %s: %w; remove it, and give your --config and --mount again", file, err)
	}
	return s, nil
}

// Save writes the list.
func (s Shares) Save(file string) error {
	data, err := json.Marshal(s)
	if err == nil {
		err = atomicfile.MkdirAll(filepath.Dir(file), 0o700)
	}
	if err != nil {
		return err
	}
	return atomicfile.Write(file, data, 0o600)
}
