//go:build e2e

// Package chaos ill-treats clusters of the built bin/kelp, as ordinary users on
// test hosts: it kills their processes, fills their disk, lets their
// certificates expire and runs 2,000 pods through them. The only remedy
// that a test may apply is to run a kelp command again. Run it with
// `make test-chaos [ROUNDS=200] [SEED=N] [RUN=TestName]`.
package chaos

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"kelp/test/images"
	"kelp/test/registry"
	"kelp/test/testhost"
)

var (
	patience = flag.Duration("patience", 10*time.Minute, "how long to wait for anything")

	lan *testhost.Network
	reg *registry.Registry
)

func TestMain(m *testing.M) {
	if err := setUpAndRun(m); err != nil {
		fmt.Fprintln(os.Stderr, "FAIL:", err)
		os.Exit(1)
	}
}

func setUpAndRun(m *testing.M) (err error) {
	if lan, err = testhost.NewNetwork(testhost.Options{}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, lan.Close()) }()
	if _, err := lan.Install(filepath.Join("..", "..", "bin", "kelp"), "kelp"); err != nil {
		return fmt.Errorf("build kelp first, with make: %w", err)
	}
	ctx := context.Background()
	if reg, err = registry.Start(ctx, lan); err != nil {
		return err
	}
	if err := errors.Join(reg.Push(ctx, images.Toolbox), reg.Push(ctx, images.Postgres)); err != nil {
		return err
	}
	m.Run()
	return nil
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// await repeats a condition until it holds, and fails with its last complaint.
func await(t *testing.T, what string, condition func() error) {
	t.Helper()
	began, said := time.Now(), false
	for err := condition(); err != nil; err = condition() {
		if !said && time.Since(began) > 30*time.Second {
			t.Logf("\tstill waiting for %s: %.600v", what, err)
			said = true
		}
		if time.Since(began) > *patience {
			t.Fatalf("waited %v for %s: %v", *patience, what, err)
		}
		time.Sleep(min(50*time.Millisecond+time.Since(began)/10, 2*time.Second))
	}
}
