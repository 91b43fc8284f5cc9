// Package borrow decides what a node gets of the host's own programs and
// devices: crun, and the CDI devices that the config names. A default cluster
// borrows nothing. It runs on the host, as the user.
package borrow

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"kelp/internal/config"
	"kelp/internal/layout"
	"kelp/internal/plan"
	"kelp/internal/subpath"
)

// Loan is what a node borrows.
type Loan struct {
	// Mounts are staged like the user's own, so the read-only ones stay so.
	Mounts []config.Mount
	Files  plan.Files
	// Notes are for the user.
	Notes []string
}

// system is what a program of the host's needs to run.
var system = []string{"/usr", "/lib", "/lib64", "/etc/ld.so.cache"}

// For returns the loan that cfg asks for.
func For(cfg config.Config) (Loan, error) {
	l := Loan{Files: plan.Files{}}
	if cfg.Runtime == config.Crun {
		if err := l.addCrun(); err != nil {
			return l, err
		}
	}
	if len(cfg.CDI.Devices) > 0 {
		if err := l.addDevices(cfg.CDI); err != nil {
			return l, err
		}
	}
	for _, m := range cfg.Mounts {
		if slices.ContainsFunc(l.Mounts, func(ours config.Mount) bool { return subpath.Within(m.Node, ours.Node) && m.Node != m.Host }) {
			return l, fmt.Errorf("mount %s: runtime: crun and cdi need the host's own files at %s; mount it at another path", m.Host, m.Node)
		}
	}
	return l, nil
}

func (l *Loan) addCrun() error {
	path, err := exec.LookPath("crun")
	if err == nil {
		path, err = filepath.Abs(path)
	}
	if errors.Is(err, exec.ErrNotFound) {
		return errors.New("runtime: crun is not on your PATH; install it, or remove runtime from the config to use kelp's runc")
	} else if err != nil {
		return fmt.Errorf("runtime: %w", err)
	}
	l.addSystem()
	l.add(config.Mount{Host: path, Node: layout.Crun, ReadOnly: true})
	return nil
}

func (l *Loan) addSystem() {
	for _, path := range system {
		if _, err := os.Stat(path); err == nil {
			l.add(config.Mount{Host: path, Node: path, ReadOnly: true})
		}
	}
}

func (l *Loan) add(m config.Mount) {
	if !slices.Contains(l.Mounts, m) {
		l.Mounts = append(l.Mounts, m)
	}
}
