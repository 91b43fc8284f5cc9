package idpool

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"kelp/internal/atomicfile"
	"kelp/internal/lockfile"
)

// LeasesFile is the ledger's record, in its folder.
const LeasesFile = "leases.json"

var (
	// ErrExhausted means that every block of a pool is taken.
	ErrExhausted = errors.New("no block of IDs is free")
	// ErrGone means that an owner's anchor does not exist.
	ErrGone = errors.New("it is gone")
)

// Lease is a block that is in use.
type Lease struct {
	// Owner names the pod or sandbox.
	Owner string `json:"owner"`
	// Anchor is a path that exists for as long as the owner does. Once it is
	// gone the block is free again, so no crash can leak one.
	Anchor string `json:"anchor"`
	// Slot is the block's place in the pool that it came from.
	Slot int `json:"slot"`
	Block
}

// Ledger records the leases of a node in a folder, layout.IDs. Any number of
// processes may use it at once.
type Ledger string

// Acquire returns the owner's lease, first giving it the pool's lowest free
// block if it has none.
func (l Ledger) Acquire(ctx context.Context, pool Pool, owner, anchor string) (lease Lease, err error) {
	if _, err = os.Lstat(anchor); errors.Is(err, os.ErrNotExist) {
		err = ErrGone
	}
	if err != nil {
		return Lease{}, fmt.Errorf("give IDs to %s: %w", owner, err)
	}
	err = l.update(ctx, func(leases []Lease) ([]Lease, error) {
		if i := slices.IndexFunc(leases, func(l Lease) bool { return l.Owner == owner }); i >= 0 {
			lease = leases[i]
			return leases, nil
		}
		slot := slices.IndexFunc(pool, func(b Block) bool { return !taken(b, leases) })
		if slot < 0 {
			return nil, ErrExhausted
		}
		lease = Lease{Owner: owner, Anchor: anchor, Slot: slot, Block: pool[slot]}
		return append(leases, lease), nil
	})
	return lease, err
}

// Release frees the owner's block, if it has one.
func (l Ledger) Release(ctx context.Context, owner string) error {
	return l.update(ctx, func(leases []Lease) ([]Lease, error) {
		return slices.DeleteFunc(leases, func(l Lease) bool { return l.Owner == owner }), nil
	})
}

// Sweep frees the blocks whose anchors are gone, and returns the other leases.
func (l Ledger) Sweep(ctx context.Context) (live []Lease, err error) {
	err = l.update(ctx, func(leases []Lease) ([]Lease, error) {
		live = leases
		return leases, nil
	})
	return live, err
}

// Parse reads the content of LeasesFile.
func Parse(data []byte) ([]Lease, error) {
	var leases []Lease
	if err := json.Unmarshal(data, &leases); err != nil {
		return nil, fmt.Errorf("read the record of ID blocks, %s: %w", LeasesFile, err)
	}
	return leases, nil
}

// update changes the live leases, under the lock.
func (l Ledger) update(ctx context.Context, change func([]Lease) ([]Lease, error)) error {
	if err := os.MkdirAll(string(l), 0o700); err != nil {
		return err
	}
	lock, err := lockfile.Wait(ctx, filepath.Join(string(l), "lock"), lockfile.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Close()
	path := filepath.Join(string(l), LeasesFile)
	var before []Lease
	data, err := os.ReadFile(path)
	if err == nil {
		before, err = Parse(data)
	}
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	after, err := change(slices.DeleteFunc(slices.Clone(before), func(l Lease) bool {
		_, err := os.Lstat(l.Anchor)
		return errors.Is(err, os.ErrNotExist)
	}))
	if err != nil || slices.Equal(before, after) {
		return err
	}
	if data, err = json.Marshal(after); err != nil {
		return err
	}
	return atomicfile.Write(path, data, 0o600)
}
