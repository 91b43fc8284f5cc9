package state

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// CheckOwn fails if the cluster's folder holds files and is not one that kelp
// made. The state folder may be anywhere, and clusters/prod is a common name.
func (c Cluster) CheckOwn() error {
	var found string
	_ = fs.WalkDir(os.DirFS(c.Dir()), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			return nil
		}
		found = filepath.Join(c.Dir(), path)
		return fs.SkipAll
	})
	if found == "" {
		return nil
	}
	for _, own := range []string{c.Node().Lock(), c.Node().Data(), c.Node().KeyFile(), c.Node().ClaimFile()} {
		if _, err := os.Lstat(own); err == nil {
			return nil
		}
	}
	if r, err := c.Load(); r != nil || errors.Is(err, ErrNewer) {
		return nil
	}
	// There may be no such folder, or another command may just have deleted it.
	if _, err := os.Lstat(found); err != nil {
		return nil
	}
	return fmt.Errorf("kelp did not make %s, so it leaves it alone; use another --name, or set KELP_HOME to a folder that only kelp uses", c.Dir())
}
