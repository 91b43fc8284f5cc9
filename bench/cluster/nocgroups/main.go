// Command nocgroups takes the cgroup out of a container's spec and then becomes
// runc, which the stock stack needs on a host that delegates no cgroups.
// It is a program because a script would slow the stock stack's pods down.
package main

import (
	"encoding/json"
	"log"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"
)

func main() {
	if i := slices.Index(os.Args, "--bundle"); i > 0 {
		if err := dropCgroup(filepath.Join(os.Args[i+1], "config.json")); err != nil {
			log.Fatal(err)
		}
	}
	self, err := os.Executable()
	if err == nil {
		err = syscall.Exec(filepath.Join(filepath.Dir(self), "runc"), os.Args, os.Environ())
	}
	log.Fatal(err)
}

func dropCgroup(path string) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var spec specs.Spec
	if err := json.Unmarshal(data, &spec); err != nil {
		return err
	}
	spec.Linux.CgroupsPath, spec.Linux.Resources = "", nil
	if data, err = json.Marshal(spec); err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o644)
}
