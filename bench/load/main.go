// Command load measures how long kelp image load takes, for one build of kelp
// or for two in turn. docs/benchmarks.md has the method.
package main

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/rand"
	_ "crypto/sha256" // go-digest leaves linking the hash to its user
	"flag"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"time"

	"github.com/opencontainers/go-digest"

	"kelp/bench/gauge"
	"kelp/bench/harness"
	"kelp/test/testhost"
)

// A shape is an image of one layer.
type shape struct{ files, fileSize int }

var shapes = []shape{{100, 20e3}, {10, 10e6}, {5000, 20e3}}

var (
	against = flag.String("against", "", "another kelp `program`, to compare with")
	rounds  = flag.Int("rounds", 7, "loads for each figure")
)

func main() { harness.Main(run) }

func run(ctx context.Context, env harness.Env) error {
	programs := []string{env.Kelp}
	if *against != "" {
		programs = append(programs, *against)
	}
	var users []*testhost.User
	for i, program := range programs {
		env.Kelp = program
		u, err := env.AddUser(fmt.Sprint("host", i), testhost.UserOptions{})
		if err != nil {
			return err
		}
		if _, err := u.Run(ctx, "kelp", "up"); err != nil {
			return err
		}
		users = append(users, u)
	}
	fmt.Printf("Milliseconds for %q: medians of %d, with the least and the most.\n", programs, *rounds)
	for _, s := range shapes {
		times := make([][]float64, len(users))
		for round := range *rounds {
			archive, err := s.archive()
			if err != nil {
				return err
			}
			for turn := range users {
				i := (turn + round) % len(users)
				took, err := load(ctx, users[i], archive)
				if err != nil {
					return err
				}
				times[i] = append(times[i], float64(took.Milliseconds()))
			}
		}
		fmt.Printf("| %d files of %d kB | %s |", s.files, s.fileSize/1000, gauge.Spread(times[0]))
		if len(users) > 1 {
			fmt.Printf(" %s | %.2f |", gauge.Spread(times[1]), gauge.Median(times[0])/gauge.Median(times[1]))
		}
		fmt.Println()
	}
	return nil
}

// load starts with nothing unsynced on the disk, so that no load pays for the last.
func load(ctx context.Context, u *testhost.User, archive []byte) (time.Duration, error) {
	if _, err := u.Run(ctx, "sync", "--file-system", "."); err != nil {
		return 0, err
	}
	cmd := u.Command(ctx, "kelp", "image", "load", "-")
	cmd.Stdin = bytes.NewReader(archive)
	began := time.Now()
	if out, err := cmd.CombinedOutput(); err != nil {
		return 0, fmt.Errorf("%w: %s", err, out)
	}
	return time.Since(began), nil
}

// archive returns a docker-archive of random files, a hundred to a folder.
func (s shape) archive() ([]byte, error) {
	files := map[string][]byte{}
	for i := range s.files {
		data := make([]byte, s.fileSize)
		rand.Read(data)
		files[fmt.Sprintf("%d/%d", i/100, i)] = data
	}
	layer, err := tarOf(files)
	if err != nil {
		return nil, err
	}
	id := digest.FromBytes(layer)
	return tarOf(map[string][]byte{
		"layer":         layer,
		"config":        fmt.Appendf(nil, `{"os": "linux", "architecture": %q, "rootfs": {"type": "layers", "diff_ids": [%q]}}`, runtime.GOARCH, id),
		"manifest.json": fmt.Appendf(nil, `[{"Config": "config", "RepoTags": ["bench:%.12s"], "Layers": ["layer"]}]`, id.Encoded()),
	})
}

func tarOf(files map[string][]byte) ([]byte, error) {
	var buf bytes.Buffer
	w := tar.NewWriter(&buf)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if err := w.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(files[name]))}); err != nil {
			return nil, err
		}
		if _, err := w.Write(files[name]); err != nil {
			return nil, err
		}
	}
	err := w.Close()
	return buf.Bytes(), err
}
