// Package idledger records which pod holds which block of a node's IDs.
package idledger

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"kelp/internal/contract/idblock"
	"kelp/internal/node/runtime/spec"
	"kelp/internal/sys/lockfile"
	"kelp/internal/sys/sparefile"
)

var (
	// ErrExhausted means that every block of a pool is taken.
	ErrExhausted = errors.New("no block of IDs is free")
	// ErrTooManyIDs means that no free block can map all the IDs that a pod needs.
	ErrTooManyIDs = errors.New("the pod, its images and its volumes have more high IDs than a small block can map")
	// ErrGone means that an owner's anchor does not exist.
	ErrGone = errors.New("it is gone")
)

// Needs is what a pod asks of its block.
type Needs struct {
	// IDs are the users and groups that it must map.
	IDs []uint32
	// Claims are the pod's, each as NAMESPACE/NAME. A file has only one owner, so
	// pods that share a claim get the same block.
	Claims []string
}

// widened returns the lease's block, made to map ids too.
func widened(l idblock.Lease, ids []uint32) (idblock.Block, bool) {
	if l.Low == 0 {
		return l.Block, true
	}
	l.High = l.Widest
	return l.Covering(ids)
}

// Ledger records the leases of a node in a folder, nodefs.IDs. Any number of
// processes may use it at once.
type Ledger string

// Acquire returns the owner's lease. If it has none that can meet its needs, it
// gets the block of a pod that shares a claim, or else the pool's lowest free one.
// A lease changes only for IDs that it lacks.
func (l Ledger) Acquire(ctx context.Context, pool idblock.Pool, owner, anchor string, needs Needs) (lease idblock.Lease, err error) {
	if _, err = os.Lstat(anchor); errors.Is(err, os.ErrNotExist) {
		err = ErrGone
	}
	if err != nil {
		return idblock.Lease{}, fmt.Errorf("give IDs to %s: %w", owner, err)
	}
	err = l.update(ctx, func(leases []idblock.Lease) ([]idblock.Lease, error) {
		mine := func(l idblock.Lease) bool { return l.Owner == owner }
		if i := slices.IndexFunc(leases, mine); i >= 0 && len(leases[i].Lacks(needs.IDs)) == 0 {
			lease = leases[i]
			return leases, nil
		}
		slot, block, err := choose(pool, leases, owner, needs)
		if err != nil {
			return nil, err
		}
		lease = idblock.Lease{Owner: owner, Anchor: anchor, Slot: slot, Block: block, Claims: strings.Join(needs.Claims, " "), Widest: block.High}
		for i := range leases {
			if leases[i].SameIDs(block) {
				leases[i].Widest = block.High
			}
		}
		return append(slices.DeleteFunc(leases, mine), lease), nil
	})
	return lease, err
}

func choose(pool idblock.Pool, leases []idblock.Lease, owner string, needs Needs) (int, idblock.Block, error) {
	for _, l := range leases {
		shares := slices.ContainsFunc(strings.Fields(l.Claims), func(claim string) bool { return slices.Contains(needs.Claims, claim) })
		if slot := slices.IndexFunc(pool, l.SameIDs); slot >= 0 && (shares || l.Owner == owner) {
			if b, ok := widened(l, needs.IDs); ok {
				return slot, b, nil
			}
		}
	}
	for slot, b := range pool {
		if b.Taken(leases) {
			continue
		} else if covering, ok := b.Covering(needs.IDs); ok {
			return slot, covering, nil
		}
		// A block that lies above all IDs can fail only for want of room.
		if _, ok := (idblock.Block{UID: math.MaxInt32, GID: math.MaxInt32, Size: b.Size}).Covering(needs.IDs); !ok {
			return 0, idblock.Block{}, ErrTooManyIDs
		}
	}
	return 0, idblock.Block{}, ErrExhausted
}

// Release frees the owner's block, if it has one.
func (l Ledger) Release(ctx context.Context, owner string) error {
	return l.update(ctx, func(leases []idblock.Lease) ([]idblock.Lease, error) {
		return slices.DeleteFunc(leases, func(l idblock.Lease) bool { return l.Owner == owner }), nil
	})
}

// Sweep frees the blocks whose anchors are gone, and returns the other leases.
func (l Ledger) Sweep(ctx context.Context) (live []idblock.Lease, err error) {
	err = l.update(ctx, func(leases []idblock.Lease) ([]idblock.Lease, error) {
		live = leases
		return leases, nil
	})
	return live, err
}

// update changes the live leases, under the lock.
func (l Ledger) update(ctx context.Context, change func([]idblock.Lease) ([]idblock.Lease, error)) error {
	if err := os.MkdirAll(string(l), 0o700); err != nil {
		return err
	}
	lock, err := lockfile.Wait(ctx, filepath.Join(string(l), "lock"), lockfile.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Close()
	path := filepath.Join(string(l), idblock.LeasesFile)
	var before []idblock.Lease
	if err := sparefile.Read(path, &before); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	after, err := change(slices.DeleteFunc(slices.Clone(before), func(l idblock.Lease) bool {
		_, err := os.Lstat(l.Anchor)
		return errors.Is(err, os.ErrNotExist)
	}))
	if err != nil || slices.Equal(before, after) {
		return err
	}
	return sparefile.Write(path, after)
}

// ThisNode describes the node that the caller runs in.
func ThisNode() (idblock.Node, error) {
	ids, err := spec.NodeIDs()
	var n idblock.Node
	for _, line := range ids.UIDs {
		n.UIDs = append(n.UIDs, line.Size)
	}
	for _, line := range ids.GIDs {
		n.GIDs = append(n.GIDs, line.Size)
	}
	return n, err
}
