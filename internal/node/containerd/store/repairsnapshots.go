package store

import (
	"context"

	"github.com/containerd/errdefs"
	bolt "go.etcd.io/bbolt"
)

// forgetLostSnapshots removes the records of the snapshots that the snapshotter
// does not know, which could be neither used nor made anew.
func (s *Store) forgetLostSnapshots(ctx context.Context) error {
	keys, err := s.snapshotKeys()
	if err != nil {
		return err
	}
	for _, key := range keys {
		if _, err = s.layers.Stat(ctx, key); errdefs.IsNotFound(err) {
			err = s.removeSnapshot(ctx, key)
		}
		if err != nil && !errdefs.IsNotFound(err) {
			return err
		}
	}
	return nil
}

// removeSnapshot removes a snapshot, and first those that were built on it.
func (s *Store) removeSnapshot(ctx context.Context, key string) error {
	children, err := s.snapshotKeys(key, "children")
	if err != nil {
		return err
	}
	for _, child := range children {
		err := s.removeSnapshot(ctx, child)
		if errdefs.IsNotFound(err) {
			// The garbage collector removes a snapshot, but not its parent's link to it.
			err = s.db.Update(func(tx *bolt.Tx) error {
				if links := s.snapshotBucket(tx, key, "children"); links != nil {
					return links.Delete([]byte(child))
				}
				return nil
			})
		}
		if err != nil {
			return err
		}
	}
	return s.layers.Remove(ctx, key)
}

// snapshotBucket returns a bucket at or below that of the snapshots, in the schema
// that package metadata documents, or nil.
func (s *Store) snapshotBucket(tx *bolt.Tx, below ...string) *bolt.Bucket {
	bucket := tx.Cursor().Bucket()
	for _, name := range append([]string{"v1", namespace, "snapshots", s.Snapshotter}, below...) {
		if bucket = bucket.Bucket([]byte(name)); bucket == nil {
			break
		}
	}
	return bucket
}

// snapshotKeys lists such a bucket. Upstream's own walk passes over lost snapshots.
func (s *Store) snapshotKeys(below ...string) (keys []string, _ error) {
	err := s.db.View(func(tx *bolt.Tx) error {
		bucket := s.snapshotBucket(tx, below...)
		if bucket == nil {
			return nil
		}
		return bucket.ForEach(func(key, _ []byte) error {
			keys = append(keys, string(key))
			return nil
		})
	})
	return keys, err
}
