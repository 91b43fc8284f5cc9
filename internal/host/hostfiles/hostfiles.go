// Package hostfiles decides which of the host's programs and devices a node gets:
// crun, and the devices and the shared folder that the config names. By default a node
// gets none of them, and only the host's time zones.
package hostfiles

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/sys/subpath"
)

// Set is the files that one node gets.
type Set struct {
	// Mounts are staged like the user's own, so the read-only ones stay so.
	Mounts []config.Mount
	Files  plan.Files
	// Notes are for the user.
	Notes []string
}

// system is what a program of the host's needs to run.
var system = []string{"/usr", "/lib", "/lib64", "/etc/ld.so.cache"}

// For returns the files that cfg asks for.
func For(cfg config.Config) (Set, error) {
	s := Set{Files: plan.Files{}}
	if cfg.Runtime == config.Crun {
		if err := s.addCrun(); err != nil {
			return s, err
		}
	}
	if len(cfg.CDI.Devices) > 0 {
		if err := s.addDevices(cfg.CDI); err != nil {
			return s, err
		}
	}
	if err := s.addPlainDevices(cfg.Devices); err != nil {
		return s, err
	}
	for _, m := range cfg.Mounts {
		if slices.ContainsFunc(s.Mounts, func(ours config.Mount) bool { return subpath.Within(m.Node, ours.Node) && m.Node != m.Host }) {
			return s, fmt.Errorf("mount %s: runtime: crun and cdi need the host's own files at %s; mount it at another path", m.Host, m.Node)
		}
	}
	s.addTimeZones(cfg.Mounts)
	return s, nil
}

// addTimeZones is for pods that mount them as a hostPath. Any mount that overlaps wins.
func (s *Set) addTimeZones(own []config.Mount) {
	const zones = "/usr/share/zoneinfo"
	overlaps := func(m config.Mount) bool { return subpath.Within(zones, m.Node) || subpath.Within(m.Node, zones) }
	if _, err := os.Stat(zones); err == nil && !slices.ContainsFunc(slices.Concat(own, s.Mounts), overlaps) {
		s.add(config.Mount{Host: zones, Node: zones, ReadOnly: true})
	}
}

func (s *Set) addCrun() error {
	path, err := exec.LookPath("crun")
	if err == nil {
		path, err = filepath.Abs(path)
	}
	if errors.Is(err, exec.ErrNotFound) {
		return errors.New("runtime: crun is not on your PATH; install it, or remove runtime from the config to use kelp's runc")
	} else if err != nil {
		return fmt.Errorf("runtime: %w", err)
	}
	s.addSystem()
	s.add(config.Mount{Host: path, Node: nodefs.Crun, ReadOnly: true})
	return nil
}

func (s *Set) addSystem() {
	for _, path := range system {
		if _, err := os.Stat(path); err == nil {
			s.add(config.Mount{Host: path, Node: path, ReadOnly: true})
		}
	}
}

func (s *Set) add(m config.Mount) {
	if !slices.Contains(s.Mounts, m) {
		s.Mounts = append(s.Mounts, m)
	}
}
