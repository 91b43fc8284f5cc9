package payload

import (
	"bytes"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/fstest"

	"github.com/klauspost/compress/zstd"
)

func packed(t *testing.T, content []byte) []byte {
	var out bytes.Buffer
	tree := fstest.MapFS{"bin/tool": {Data: content, Mode: 0o700}, "licenses/tool": {Data: []byte("free"), Mode: 0o600}}
	if err := Pack(&out, strings.NewReader("the program"), tree); err != nil {
		t.Fatal(err)
	}
	return out.Bytes()
}

func open(t *testing.T, file []byte) (*Archive, error) {
	path := filepath.Join(t.TempDir(), "kelp")
	if err := os.WriteFile(path, file, 0o600); err != nil {
		t.Fatal(err)
	}
	a, err := Open(path)
	if err == nil {
		t.Cleanup(func() { a.Close() })
	}
	return a, err
}

func ensure(t *testing.T, content, store string) *Unpacked {
	a, err := open(t, packed(t, []byte(content)))
	if err != nil {
		t.Fatal(err)
	}
	u, err := a.Ensure(t.Context(), store, func() {})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { u.Lock.Close() })
	if got, _ := os.ReadFile(filepath.Join(u.Dir, "bin/tool")); string(got) != content {
		t.Fatalf("unpacked %q, want %q", got, content)
	}
	return u
}

func TestUnpacksOnceAmongRacers(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o077))
	a, err := open(t, packed(t, []byte("v1")))
	if err != nil {
		t.Fatal(err)
	}
	store := t.TempDir()
	var unpacks atomic.Int32
	var racers sync.WaitGroup
	for range 8 {
		racers.Go(func() {
			u, err := a.Ensure(t.Context(), store, func() { unpacks.Add(1) })
			if err != nil {
				t.Error(err)
				return
			}
			defer u.Lock.Close()
			for name, want := range map[string]os.FileMode{".": 0o755, "bin": 0o755, "bin/tool": 0o755, "licenses/tool": 0o644} {
				if info, err := os.Stat(filepath.Join(u.Dir, name)); err != nil || info.Mode().Perm() != want {
					t.Errorf("%s: %v, %v; want mode %v", name, info, err, want)
				}
			}
		})
	}
	racers.Wait()
	if unpacks.Load() != 1 {
		t.Errorf("unpacked %d times", unpacks.Load())
	}
}

func TestMendsWhatACleanerRemoved(t *testing.T) {
	store := t.TempDir()
	// Like a running node's mount, this holds the folder and not its name.
	inUse, err := os.OpenRoot(ensure(t, "v1", store).Dir)
	if err != nil {
		t.Fatal(err)
	}
	defer inUse.Close()
	if err := inUse.Remove("bin/tool"); err != nil {
		t.Fatal(err)
	}
	ensure(t, "v1", store)
	if _, err := inUse.Stat("bin/tool"); err != nil {
		t.Error(err)
	}
}

func TestPruneSparesWhatIsInUse(t *testing.T) {
	store := t.TempDir()
	used, unused := ensure(t, "v1", store), ensure(t, "v2", store)
	unused.Lock.Close()
	ensure(t, "v3", store)
	if _, err := os.Stat(used.Dir); err != nil {
		t.Error(err)
	}
	if _, err := os.Stat(unused.Dir); err == nil {
		t.Error("an unused payload stayed")
	}
}

func TestFilesOfAnyLengthComeOutWhole(t *testing.T) {
	content := make([]byte, 12*frameSize+1)
	for i := range content {
		content[i] = byte(i >> 10 % 251) // No two frames are alike.
	}
	for _, size := range []int{0, frameSize - 1, frameSize, frameSize + 1, len(content)} {
		a, err := open(t, packed(t, content[:size]))
		if err != nil {
			t.Fatal(err)
		}
		u, err := a.Ensure(t.Context(), t.TempDir(), func() {})
		if err != nil {
			t.Fatal(err)
		}
		u.Lock.Close()
		if got, err := os.ReadFile(filepath.Join(u.Dir, "bin/tool")); err != nil || !bytes.Equal(got, content[:size]) {
			t.Errorf("%d bytes were unpacked wrongly: %v", size, err)
		}
		// Any other reader of zip and zstd gets the same.
		a.zip.RegisterDecompressor(zstd.ZipMethodWinZip, zstd.ZipDecompressor())
		if got, err := fs.ReadFile(a.zip, "bin/tool"); err != nil || !bytes.Equal(got, content[:size]) {
			t.Errorf("%d bytes were read wrongly as a stream: %v", size, err)
		}
	}
}

func TestNoDamagedByteOfAFrameGetsThrough(t *testing.T) {
	content := strings.Repeat("a program ", 10)
	whole := packed(t, []byte(content))
	begin := bytes.Index(whole, lengthPrefix)
	for i := begin; i < begin+bytes.Index(whole[begin:], []byte("PK\x03\x04")); i++ {
		file := bytes.Clone(whole)
		file[i] ^= 0xff
		a, err := open(t, file)
		if err != nil {
			t.Fatal(err)
		}
		if _, err := a.Ensure(t.Context(), t.TempDir(), func() {}); err == nil || !strings.Contains(err.Error(), "bin/tool is damaged") {
			t.Errorf("byte %d: %v", i-begin, err)
		}
	}
}

func TestDamagedFileLeavesNothing(t *testing.T) {
	content := make([]byte, 100_000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	file := packed(t, content)
	if !bytes.Equal(file, packed(t, content)) {
		t.Error("packing is not reproducible")
	}
	if _, err := open(t, file[:len(file)/2]); err == nil || !strings.Contains(err.Error(), "copy it again") {
		t.Errorf("a file cut short: %v", err)
	}
	file[len(file)/2] ^= 1
	a, err := open(t, file)
	if err != nil {
		t.Fatal(err)
	}
	store := t.TempDir()
	if _, err := a.Ensure(t.Context(), store, func() {}); err == nil || !strings.Contains(err.Error(), "bin/tool is damaged") {
		t.Errorf("a flipped bit: %v", err)
	}
	if left, _ := filepath.Glob(store + "/*/*"); len(left) > 0 {
		t.Errorf("left %v", left)
	}
}
