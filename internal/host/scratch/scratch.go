// Package scratch makes the temporary folders of kelp's commands, and finds those
// that a killed command left behind. Their parent folder may hold the user's files
// too, so each name must prove that kelp made it.
package scratch

import (
	"context"
	"crypto/rand"
	"errors"
	"iter"
	"os"
	"path/filepath"
	"regexp"

	"kelp/internal/sys/lockfile"
)

// lockSuffix ends the name of the lock beside each folder.
const lockSuffix = ".lock"

var ownName = regexp.MustCompile(`^(kelp-([a-z0-9-]+)-[A-Z2-7]{26})(\.lock)?$`)

// Folder is a temporary folder, which no other command takes while Lock is open.
type Folder struct {
	Path string
	// Purpose is as given to Reserve.
	Purpose string
	// Lock is nil if the file system could not make one.
	Lock *os.File
}

// Name returns a new path in temp. What is put there is abandoned at once. A
// purpose has lower-case letters, digits and hyphens.
func Name(temp, purpose string) (string, error) {
	return filepath.Join(temp, "kelp-"+purpose+"-"+rand.Text()[:26]), os.MkdirAll(temp, 0o700)
}

// Reserve is Name for a folder that the caller will make and use.
func Reserve(ctx context.Context, temp, purpose string) (Folder, error) {
	path, err := Name(temp, purpose)
	if err != nil {
		return Folder{}, err
	}
	f := Folder{Path: path, Purpose: purpose}
	// A file system without locks is refused by a trial, which needs a folder.
	if f.Lock, _ = lockfile.Wait(ctx, f.Path+lockSuffix, lockfile.Exclusive); f.Lock != nil {
		host, _ := os.Hostname()
		_, _ = f.Lock.WriteString(host) // Only other hosts read it.
	}
	return f, nil
}

// Remove removes the folder by the given means, and gives up its lock. If that
// fails, the folder is one of Abandoned.
func (f Folder) Remove(removeAll func(path string) error) error {
	defer f.Lock.Close()
	if _, err := os.Lstat(f.Path); !os.IsNotExist(err) {
		if err := removeAll(f.Path); err != nil {
			return err
		}
	}
	return os.RemoveAll(f.Path + lockSuffix)
}

// Abandoned takes over each folder in temp whose command has ended.
func Abandoned(temp string) iter.Seq[Folder] {
	return func(yield func(Folder) bool) {
		entries, _ := os.ReadDir(temp)
		seen := map[string]bool{}
		for _, entry := range entries {
			name := ownName.FindStringSubmatch(entry.Name())
			if name == nil || seen[name[1]] {
				continue
			}
			seen[name[1]] = true
			f := Folder{Path: filepath.Join(temp, name[1]), Purpose: name[2]}
			if f.mayBeInUseElsewhere() {
				continue
			}
			// On a full disk no lock can be made, and removing the folder is the remedy.
			var err error
			if f.Lock, err = lockfile.Try(f.Path+lockSuffix, lockfile.Exclusive); !errors.Is(err, lockfile.ErrHeld) && !yield(f) {
				return
			}
		}
	}
}

func (f Folder) mayBeInUseElsewhere() bool {
	own, _ := os.Hostname()
	maker, _ := os.ReadFile(f.Path + lockSuffix)
	return len(maker) > 0 && string(maker) != own && lockfile.Local(filepath.Dir(f.Path))
}
