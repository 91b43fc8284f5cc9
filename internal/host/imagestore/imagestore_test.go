package imagestore

import (
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newHolders(t *testing.T, count int) (s Store, holders []Holder) {
	s = Store(filepath.Join(t.TempDir(), "store"))
	for range count {
		holders = append(holders, Holder{s, t.TempDir()})
	}
	return s, holders
}

func put(t *testing.T, h Holder, text string) digest.Digest {
	t.Helper()
	u, err := h.NewUpload()
	check(t, err)
	defer u.Close()
	_, err = u.Write([]byte(text))
	check(t, err)
	blob, err := u.Commit("")
	check(t, errors.Join(err, u.Unshared))
	return blob.Digest
}

func (s Store) has(d digest.Digest) bool {
	_, ok := Holder{Dir: string(s)}.Has(d)
	return ok
}

func TestABlobIsOneFileForAsLongAsItIsHeld(t *testing.T) {
	s, holders := newHolders(t, 3)
	random, texts := rand.New(rand.NewPCG(1, 2)), []string{"", "a", "bb", "ccc"}
	held := map[digest.Digest][]Holder{}
	for range 200 {
		h, text := holders[random.IntN(len(holders))], texts[random.IntN(len(texts))]
		d := digest.FromString(text)
		had := slices.Contains(held[d], h)
		held[d] = slices.DeleteFunc(held[d], func(other Holder) bool { return other == h })
		if random.IntN(2) == 0 {
			held[put(t, h, text)] = append(held[d], h)
		} else if err := h.Remove(d); (err == nil) != had {
			t.Fatalf("it had the blob: %t, and its removal gave %v", had, err)
		}
		check(t, s.Sweep())
		for d, holders := range held {
			shared, err := os.Stat(blobFile(string(s), d))
			if (err == nil) != (len(holders) > 0) {
				t.Fatalf("%d hold a blob, and the store says %v", len(holders), err)
			}
			for _, h := range holders {
				if own, _ := os.Stat(blobFile(h.Dir, d)); !os.SameFile(own, shared) {
					t.Fatal("a holder has a copy of its own")
				}
			}
		}
	}
}

func TestAWrongOrDamagedBlobIsNotShared(t *testing.T) {
	s, h := newHolders(t, 2)
	d := put(t, h[0], "layer")
	u, err := h[1].NewUpload()
	check(t, err)
	defer u.Close()
	for _, claimed := range []digest.Digest{d, digest.SHA512.FromString("layer"), "sha256:../../x"} {
		if _, err := u.Commit(claimed); !errors.Is(err, ErrWrongDigest) {
			t.Errorf("nothing passed as %s: %v", claimed, err)
		}
	}
	check(t, s.remember(d, "key"))
	check(t, os.WriteFile(blobFile(h[0].Dir, d), []byte("LAYER"), 0o600))
	if h[1].claim(d, "key") {
		t.Error("the cache gave out a damaged blob")
	}
	for _, h := range slices.Backward(h) {
		if put(t, h, "layer"); !hasDigest(blobFile(h.Dir, d), d) {
			t.Error("a new copy did not mend the blob")
		}
	}
}

func TestTheCacheKeepsTheLatestPullsAndNothingElse(t *testing.T) {
	s, h := newHolders(t, 1)
	blobs := map[string]digest.Digest{}
	for text, age := range map[string]time.Duration{"newest": 0, "newer!": time.Hour, "oldest": 2 * time.Hour, "x": maxCacheAge + time.Hour, "y": -1} {
		d := put(t, h[0], text)
		if blobs[text] = d; age >= 0 {
			check(t, s.remember(d, "key"))
			check(t, os.Chtimes(s.pullFile(d, "key"), time.Time{}, time.Now().Add(-age)))
		}
		check(t, h[0].Remove(d))
	}
	foreign := []string{filepath.Join(string(s), "sha256", "notes.txt"), filepath.Join(s.pulls(), "notes.txt")}
	for _, file := range foreign {
		check(t, os.WriteFile(file, nil, 0o600))
	}
	check(t, s.sweep(func(int64) int64 { return 15 }))
	for text, d := range blobs {
		if want := text == "newest" || text == "newer!"; s.has(d) != want || h[0].claim(d, "key") != want {
			t.Errorf("%q is kept: %t", text, !want)
		}
	}
	oldLock := filepath.Join(string(s), blobs["x"].Encoded()+".lock")
	check(t, errors.Join(os.WriteFile(oldLock, nil, 0o600), h[0].Remove(blobs["newest"]), s.Prune()))
	if _, err := os.Stat(oldLock); err == nil {
		t.Error("the lock of a holder that was killed stays")
	}
	if s.has(blobs["newest"]) || !s.has(blobs["newer!"]) {
		t.Error("a prune must take all that nobody holds, and no more")
	}
	for _, file := range foreign {
		_, err := os.Stat(file)
		check(t, err)
	}
}
