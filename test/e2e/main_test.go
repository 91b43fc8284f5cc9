//go:build e2e

// Package e2e drives the built bin/kelp as ordinary users do, on test hosts.
// Run it with `make test-e2e`, or `make test-e2e RUN=TestName`.
//
// All hosts are on one closed network with a registry that serves the images
// of kelp/test/images, as registry.test/toolbox:1 and so on. A test gets a
// terminal from sharedCluster if it can keep to a namespace, from newCluster
// if it needs other settings or disturbs the node, or from newUser.
package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"kelp/test/images"
	"kelp/test/registry"
	"kelp/test/testhost"
)

var (
	kelpBinary = filepath.Join("..", "..", "bin", "kelp")

	lan *testhost.Network
	reg *registry.Registry
)

func TestMain(m *testing.M) {
	if err := runOnNetwork(m); err != nil {
		fmt.Fprintln(os.Stderr, "FAIL:", err)
		os.Exit(1)
	}
}

func runOnNetwork(m *testing.M) (err error) {
	if _, err := os.Stat(kelpBinary); err != nil {
		return fmt.Errorf("build kelp first, with make: %w", err)
	}
	if lan, err = testhost.NewNetwork(testhost.Options{}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, lan.Close()) }()
	// A rebuild during the run must not change what is being tested.
	if kelpBinary, err = lan.Install(kelpBinary, "kelp-under-test"); err != nil {
		return err
	}
	if err := errors.Join(installTool("kubectl"), installTool("helm")); err != nil {
		return err
	}
	ctx := context.Background()
	if reg, err = registry.Start(ctx, lan); err != nil {
		return err
	}
	for _, im := range images.All {
		if err := reg.Push(ctx, im); err != nil {
			return err
		}
	}
	m.Run()
	return nil
}

// installTool puts a stock program on every user's PATH: the one that
// `make test-tools` built, or else the machine's.
func installTool(name string) error {
	cache, _ := os.UserCacheDir()
	path, err := exec.LookPath(filepath.Join(cache, "kelp", "bin", name))
	if err != nil {
		path, err = exec.LookPath(name)
	}
	if err != nil {
		return fmt.Errorf("`make test-tools` builds %s: %w", name, err)
	}
	_, err = lan.Install(path, name)
	return err
}
