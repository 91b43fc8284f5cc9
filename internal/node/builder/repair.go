package builder

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/plan"
	"kelp/internal/node/boltfile"
	"kelp/internal/node/builder/buildcache"
	"kelp/internal/sys/atomicfile"
)

// unsyncedFile has the host's boot ID while the cache may have files that are not on
// disk. BuildKit syncs neither its copy of a context nor a cache mount.
const unsyncedFile = buildcache.Root + "/unsynced"

// openCache starts the cache anew unless it can be trusted.
func openCache(ctx context.Context, n *plan.Node) error {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return err
	}
	flaw, err := cacheFlaw(ctx, n, boot)
	if err != nil {
		return err
	} else if flaw != "" {
		if _, err := os.Stat(buildcache.Root); err == nil {
			logrus.Warnf("repair: %s, so the build cache is removed", flaw)
		}
		if err := errors.Join(buildcache.Remove(ctx), atomicfile.MkdirAll(buildcache.Root, 0o700)); err != nil {
			return err
		}
	}
	return atomicfile.Write(unsyncedFile, boot, 0o600)
}

// cacheFlaw returns "" for a cache that is whole.
func cacheFlaw(ctx context.Context, n *plan.Node, boot []byte) (string, error) {
	if last, err := os.ReadFile(unsyncedFile); err == nil && !bytes.Equal(last, boot) {
		return "the host has restarted since a builder was cut short", nil
	}
	for _, file := range []string{"cache.db", "history.db", "containerd-" + n.Snapshotter + "/metadata_v2.db"} {
		err := boltfile.Check(filepath.Join(buildcache.Root, file))
		if damage, ok := errors.AsType[boltfile.Damage](err); ok {
			return fmt.Sprint(file, " ", damage), nil
		} else if err != nil {
			return "", err
		}
	}
	c, err := buildcache.Connect()
	if err != nil {
		return "", err
	}
	defer c.Close()
	if held, err := c.LeasesService().List(ctx); err != nil || len(held) > 0 {
		return "", err
	}
	return "containerd has none of its layers", nil
}

// closeCache puts the cache on disk, once nothing writes to it.
func closeCache() error {
	f, err := os.Open(unsyncedFile)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := unix.Syncfs(int(f.Fd())); err != nil {
		return err
	}
	return os.Remove(unsyncedFile)
}
