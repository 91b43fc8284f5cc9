// Package payload packs and unpacks the programs that kelp carries. They are a
// zip archive, compressed with zstd, at the end of the kelp file itself. The
// archive's comment is a digest of its content, and names the unpacked folder.
package payload

import (
	"archive/zip"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"kelp/internal/sys/lockfile"
)

const (
	lockSuffix    = ".lock"
	partialSuffix = ".partial"
	// unpackLock is held by whoever changes the store.
	unpackLock = "lock"
)

var validID = regexp.MustCompile(`^[0-9a-f]{24}$`)

// Archive is a packed payload.
type Archive struct {
	zip *zip.ReadCloser
	// WithBuilder has the builder unpacked too, which no start needs.
	WithBuilder bool
}

// Builder is the builder's path in an unpacked payload.
const Builder = "bin/kelp-builder"

// OpenOwn opens the payload of the running program, even if its file is gone.
func OpenOwn() (*Archive, error) { return Open("/proc/self/exe") }

// Open opens the payload at the end of the file at path.
func Open(path string) (*Archive, error) {
	r, err := zip.OpenReader(path)
	if err == nil && !validID.MatchString(r.Comment) {
		r.Close()
		err = zip.ErrFormat
	}
	if err != nil {
		return nil, fmt.Errorf("this kelp file carries no payload (%w): it is cut short, stripped, or was not built by make; copy it again", err)
	}
	return &Archive{zip: r}, nil
}

// Close closes the archive.
func (a *Archive) Close() error { return a.zip.Close() }

// Unpacked is a payload on disk. It is not pruned while Lock is open in any process.
type Unpacked struct {
	Dir  string
	Lock *os.File
}

// Ensure unpacks the archive into the folder store, unless it is there whole.
// It calls starting if it has to.
func (a *Archive) Ensure(ctx context.Context, store string, starting func()) (*Unpacked, error) {
	if err := os.MkdirAll(store, 0o700); err != nil {
		return nil, err
	}
	storeLock, err := lockfile.Wait(ctx, filepath.Join(store, unpackLock), lockfile.Exclusive)
	if err != nil {
		return nil, err
	}
	defer storeLock.Close()
	dir := filepath.Join(store, a.zip.Comment)
	lock, err := lockfile.Try(dir+lockSuffix, lockfile.Shared)
	if err != nil {
		return nil, err
	}
	if files := a.missing(dir); len(files) > 0 {
		starting()
		prune(store)
		if err := unpack(ctx, files, dir); err != nil {
			lock.Close()
			return nil, fmt.Errorf("unpack kelp's programs into %s: %w", store, err)
		}
	}
	return &Unpacked{Dir: dir, Lock: lock}, nil
}

// Mend is Ensure for a folder that is in use. It takes no lock while that is whole.
func (a *Archive) Mend(ctx context.Context, dir string, starting func()) error {
	if len(a.missing(dir)) == 0 {
		return nil
	}
	programs, err := a.Ensure(ctx, filepath.Dir(dir), starting)
	if err != nil {
		return err
	}
	return programs.Lock.Close()
}

// missing lists the files that dir lacks, such as those that a cleaner of
// scratch space has removed. The others were verified when they were unpacked.
func (a *Archive) missing(dir string) []*zip.File {
	return slices.DeleteFunc(slices.Clone(a.zip.File), func(f *zip.File) bool {
		if f.Name == Builder && !a.WithBuilder {
			return true
		}
		info, err := os.Lstat(filepath.Join(dir, f.Name))
		return err == nil && info.Mode().IsRegular() && uint64(info.Size()) == f.UncompressedSize64 && info.Mode()&f.Mode()&0o500 == f.Mode()&0o500
	})
}

// unpack moves files into dir only once all are whole on disk. It keeps the
// folder itself, which running nodes have mounted.
func unpack(ctx context.Context, files []*zip.File, dir string) error {
	partial := dir + partialSuffix
	if err := os.RemoveAll(partial); err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(partial) }()
	if err := os.Mkdir(partial, 0o700); err != nil {
		return err
	}
	d, err := newDecompressor()
	if err != nil {
		return err
	}
	defer d.decoder.Close()
	work, ctx := errgroup.WithContext(ctx)
	work.SetLimit(8)
	for _, f := range files {
		work.Go(func() error { return unpackFile(ctx, d, f, partial) })
	}
	if err := work.Wait(); err != nil {
		return err
	}
	for _, f := range files {
		if err := mkdirAll(filepath.Dir(dir), filepath.Join(filepath.Base(dir), filepath.Dir(f.Name))); err != nil {
			return err
		}
		if err := os.Rename(filepath.Join(partial, f.Name), filepath.Join(dir, f.Name)); err != nil {
			return err
		}
	}
	return nil
}

func unpackFile(ctx context.Context, d *decompressor, f *zip.File, dir string) error {
	if !filepath.IsLocal(f.Name) {
		return fmt.Errorf("the payload names a file outside it: %q", f.Name)
	}
	if err := mkdirAll(dir, filepath.Dir(f.Name)); err != nil {
		return err
	}
	in, err := f.OpenRaw()
	if err != nil {
		return damaged(f, err)
	}
	out, err := os.OpenFile(filepath.Join(dir, f.Name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer out.Close()
	err = d.copy(ctx, out, in, int64(f.UncompressedSize64))
	if _, onDisk := errors.AsType[*fs.PathError](err); onDisk {
		return err
	} else if ctx.Err() != nil {
		return context.Cause(ctx)
	} else if err != nil {
		return damaged(f, err)
	}
	return errors.Join(out.Chmod(f.Mode().Perm()), out.Sync(), out.Close())
}

func damaged(f *zip.File, err error) error {
	return fmt.Errorf("%s is damaged in the kelp file (%w); copy kelp again", f.Name, err)
}

// mkdirAll makes folders that every ID in the node can enter, whatever the umask.
func mkdirAll(base, rel string) error {
	for part := range strings.SplitSeq(rel, "/") {
		base = filepath.Join(base, part)
		if err := os.Mkdir(base, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		if err := os.Chmod(base, 0o755); err != nil {
			return err
		}
	}
	return nil
}

// Prune removes the payloads in store that no process uses.
func Prune(ctx context.Context, store string) error {
	lock, err := lockfile.Wait(ctx, filepath.Join(store, unpackLock), lockfile.Exclusive)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer lock.Close()
	prune(store)
	return nil
}

// prune is best effort: what stays costs only space, and is tried again.
func prune(store string) {
	entries, _ := os.ReadDir(store)
	for _, entry := range entries {
		id, ok := strings.CutSuffix(entry.Name(), lockSuffix)
		if !ok || !validID.MatchString(id) {
			continue
		}
		dir := filepath.Join(store, id)
		if lockfile.Held(dir) {
			continue // Its lock may be a new file, but a keeper has pinned it.
		}
		if lock, err := lockfile.Try(dir+lockSuffix, lockfile.Exclusive); err == nil {
			if os.RemoveAll(dir) == nil && os.RemoveAll(dir+partialSuffix) == nil {
				_ = os.Remove(dir + lockSuffix)
			}
			lock.Close()
		}
	}
}
