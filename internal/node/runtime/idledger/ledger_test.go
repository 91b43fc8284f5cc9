package idledger

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"testing"

	"kelp/internal/contract/config"
	"kelp/internal/contract/idblock"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// pools cover the same IDs with blocks of two sizes.
func pools() []idblock.Pool {
	large, _ := idblock.Fixed(idblock.Block{UID: 1000, GID: 1000, Size: 100}, 8)
	small, _ := idblock.Fixed(idblock.Block{UID: 1050, GID: 1000, Size: 50}, 14)
	return []idblock.Pool{large, small}
}

// The ledger does what a plain map would, whatever the order of events.
func TestLedgerAgainstAModel(t *testing.T) {
	for seed := range uint64(5) {
		random := rand.New(rand.NewPCG(seed, 0))
		dir := t.TempDir()
		ledger := Ledger(filepath.Join(dir, "ids"))
		model := map[string]idblock.Lease{}
		for range 150 {
			owner := strconv.Itoa(random.IntN(25))
			anchor := filepath.Join(dir, owner)
			switch pool := pools()[random.IntN(2)]; random.IntN(6) {
			case 0:
				check(t, ledger.Release(t.Context(), owner))
				delete(model, owner)
			case 1: // The owner crashes.
				check(t, os.RemoveAll(anchor))
				delete(model, owner)
				live, err := ledger.Sweep(t.Context())
				if err != nil || len(live) != len(model) {
					t.Fatalf("seed %d: swept to %v, %v; want %v", seed, live, err, model)
				}
			default:
				check(t, os.MkdirAll(anchor, 0o700))
				want, ok := model[owner]
				for slot := 0; !ok && slot < len(pool); slot++ {
					b, _ := pool[slot].Covering(nil)
					want, ok = idblock.Lease{Owner: owner, Anchor: anchor, Slot: slot, Block: b, Widest: b.High}, true
					for _, other := range model {
						ok = ok && !other.Overlaps(want.Block)
					}
				}
				got, err := ledger.Acquire(t.Context(), pool, owner, anchor, Needs{})
				if ok && (err != nil || got != want) || !ok && !errors.Is(err, ErrExhausted) {
					t.Fatalf("seed %d: got %+v, %v; want %+v, %v", seed, got, err, want, ok)
				} else if ok {
					model[owner] = got
				}
			}
		}
	}
}

func TestCorruptLedgerIsNotTakenForEmpty(t *testing.T) {
	dir := t.TempDir()
	check(t, os.WriteFile(filepath.Join(dir, idblock.LeasesFile), []byte(`[{"owner":`), 0o600))
	if lease, err := Ledger(dir).Acquire(t.Context(), pools()[0], "pod", dir, Needs{}); err == nil {
		t.Errorf("got %+v", lease)
	}
}

// Each racer marks the IDs that it holds with files that only one can create.
func TestRacingProcessesNeverShareAnID(t *testing.T) {
	const dirVariable, racerVariable = "IDPOOL_TEST_DIR", "IDPOOL_TEST_RACER"
	if dir := os.Getenv(dirVariable); dir != "" {
		race(t, dir, os.Getenv(racerVariable))
		return
	}
	dir := t.TempDir()
	var racers sync.WaitGroup
	for racer := range 20 {
		racers.Go(func() {
			cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
			cmd.Env = append(os.Environ(), dirVariable+"="+dir, fmt.Sprint(racerVariable, "=", racer))
			if out, err := cmd.CombinedOutput(); err != nil {
				t.Errorf("racer %d: %v\n%s", racer, err, out)
			}
		})
	}
	racers.Wait()
	if live, err := Ledger(dir).Sweep(t.Context()); err != nil || len(live) > 0 {
		t.Errorf("left: %v, %v", live, err)
	}
}

func race(t *testing.T, dir, name string) {
	seed, _ := strconv.ParseUint(name, 10, 64)
	random := rand.New(rand.NewPCG(seed, 0))
	for won := 0; won < 5; {
		owner := fmt.Sprint(name, "-", won)
		anchor := filepath.Join(dir, owner)
		check(t, os.MkdirAll(anchor, 0o700))
		lease, err := Ledger(dir).Acquire(t.Context(), pools()[random.IntN(2)], owner, anchor, Needs{})
		if errors.Is(err, ErrExhausted) {
			continue
		}
		check(t, err)
		won++
		var marks []string
		for offset := uint32(0); offset < lease.Size; offset += 50 {
			marks = append(marks, fmt.Sprint(dir, "/uid", lease.UID+offset), fmt.Sprint(dir, "/gid", lease.GID+offset))
		}
		for _, mark := range marks {
			check(t, os.Mkdir(mark, 0o700))
		}
		if again, err := Ledger(dir).Acquire(t.Context(), nil, owner, anchor, Needs{}); err != nil || again != lease {
			t.Fatalf("had %+v, and then %+v, %v", lease, again, err)
		}
		for _, mark := range marks {
			check(t, os.Remove(mark))
		}
		if random.IntN(2) == 0 {
			check(t, Ledger(dir).Release(t.Context(), owner))
		}
		check(t, os.Remove(anchor))
	}
}

func TestPodsOfOneClaimShareABlock(t *testing.T) {
	dir, pool := t.TempDir(), idblock.New(idblock.Node{UIDs: []uint32{1, 65536}, GIDs: []uint32{1, 65536}}, config.UserNamespaces{})
	acquire := func(owner string, id uint32, claims ...string) idblock.Block {
		t.Helper()
		lease, err := Ledger(dir).Acquire(t.Context(), pool, owner, dir, Needs{[]uint32{id}, claims})
		if _, mapped := lease.UIDs().ToNode(id); err != nil || !mapped {
			t.Fatalf("%s got %+v, %v", owner, lease, err)
		}
		return lease.Block
	}
	db, job := acquire("db", 999, "a/data"), acquire("job", 40001, "a/backups", "a/data")
	check(t, Ledger(dir).Release(t.Context(), "job"))
	next := acquire("next", 40002, "a/data")
	place, _ := job.UIDs().ToNode(40001)
	if id, _ := next.UIDs().ToPod(place); !db.SameIDs(job) || !db.SameIDs(next) || id != 40001 || acquire("db", 999) != db {
		t.Errorf("the blocks are %+v, %+v and %+v", db, job, next)
	}
	// The next free block has this pod's user among its own IDs.
	if other := acquire("other", pool[1].UID+5, "b/data"); !other.SameIDs(pool[2]) {
		t.Errorf("a pod of another claim got %+v", other)
	}
	var many Needs
	for id := range uint32(200) {
		many.IDs = append(many.IDs, 4000+id)
	}
	if _, err := Ledger(dir).Acquire(t.Context(), pool, "many", dir, many); !errors.Is(err, ErrTooManyIDs) {
		t.Error(err)
	}
}

func TestABlockThatWasStoredWithoutLowKeepsItsMap(t *testing.T) {
	leases, err := idblock.Parse([]byte(`[{"owner":"pod/a","anchor":"/","slot":0,"uid":12288,"gid":12288,"size":2048}]`))
	check(t, err)
	want := idblock.Map{{HostID: 12288, Size: 2047}, {ContainerID: idblock.Nobody, HostID: 14335, Size: 1}}
	if b, _ := widened(leases[0], []uint32{10001}); !slices.Equal(b.UIDs(), want) || !slices.Equal(idblock.BlockOfMaps(want, want).UIDs(), want) {
		t.Errorf("got %v, want %v", b.UIDs(), want)
	}
}
