package main

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"syscall"
	"time"

	oci "github.com/opencontainers/image-spec/specs-go/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"kelp/bench/gauge"
	"kelp/bench/harness"
	"kelp/bench/kube"
	"kelp/bench/peers"
	"kelp/test/images"
	"kelp/test/registry"
	"kelp/test/testhost"
)

const (
	kelpName  = "kelp"
	stockName = "stock"
)

// lab is a registry, and for each round a user who has both stacks.
type lab struct {
	options
	harness.Env
	registry *registry.Registry
	peerBin  string
	rounds   [][]*site
	report   report
}

// A site is one stack on a host of its own, so that all of the user's processes
// there are the stack's. No two sites share a program file, and so its pages.
type site struct {
	name  string
	user  *testhost.User
	stack stack
	api   *typedcorev1.CoreV1Client
}

func (l *lab) build(ctx context.Context) (err error) {
	if l.registry, err = registry.Start(ctx, l.Network); err != nil {
		return err
	}
	program, err := images.Copy(filepath.Join(l.payload, "bin/pause"), "/pause", 0o755)
	if err != nil {
		return err
	}
	pause := images.Image{Name: "pause:1", Config: oci.ImageConfig{Entrypoint: []string{"/pause"}}, Layers: []images.Layer{{Files: []images.File{program}}}}
	if l.peerBin, err = peers.Share(ctx, l.peers, l.Network); err != nil {
		return err
	}
	if err := errors.Join(l.registry.Push(ctx, pause), l.registry.Push(ctx, images.Toolbox)); err != nil {
		return err
	}
	for round := range l.starts {
		if err := l.addRound(ctx, round); err != nil {
			return err
		}
	}
	// The copies would otherwise be written out during a measurement.
	syscall.Sync()
	return nil
}

func (l *lab) addRound(ctx context.Context, round int) error {
	var sites []*site
	for _, name := range []string{kelpName, stockName} {
		if !l.stacks.MatchString(name) {
			continue
		}
		host, err := l.Network.AddHost(fmt.Sprint(name, round))
		if err != nil {
			return err
		}
		s := &site{name: name}
		if len(sites) == 0 {
			s.user, err = host.AddUser("ann", testhost.UserOptions{})
		} else {
			s.user, err = host.Admit(sites[0].user)
		}
		if err != nil {
			return err
		}
		if name == kelpName {
			s.stack, err = l.installKelp(s.user)
		} else {
			s.stack, err = l.installStock(ctx, s.user)
		}
		if err != nil {
			return fmt.Errorf("install %s: %w", name, err)
		}
		sites = append(sites, s)
	}
	l.rounds = append(l.rounds, sites)
	return nil
}

// inTurn calls f for each site, with another going first in each round.
func inTurn(sites []*site, round int, f func(*site) error) error {
	for i := range sites {
		s := sites[(i+round)%len(sites)]
		if err := f(s); err != nil {
			return fmt.Errorf("%s, in %s: %w", s.name, s.user.Home, err)
		}
	}
	return nil
}

// usage is that of all of a site's processes, pods included.
type usage struct {
	// anonymousMB is what the kernel cannot take back without swap. pssMB adds the
	// mapped pages of files, which are mostly the programs' code.
	anonymousMB, pssMB float64
	cpu                time.Duration
}

func (s *site) usage() (usage, error) {
	all, err := gauge.Of(s.user)
	return usage{all.Megabytes("Pss_Anon"), all.Megabytes("Pss"), all.CPUTime()}, err
}

// steadyMemory is the site's anonymous memory in megabytes, once that has settled.
func (l *lab) steadyMemory(ctx context.Context, s *site) (float64, error) {
	return settle(ctx, l.steady, func() (float64, error) {
		all, err := gauge.Of(s.user)
		return all.Megabytes("Pss_Anon"), err
	})
}

// onNewClusters calls work while each site runs a new cluster. The clusters start
// together, so that they are of one age. Each has run two pods, which shows that
// all its parts work, and is empty again.
func (l *lab) onNewClusters(ctx context.Context, sites []*site, name string, work func() error) error {
	if err := together(sites, func(s *site) error {
		if _, err := l.fetchPage(ctx, s, name); err != nil {
			return err
		}
		return s.clearPage(ctx)
	}); err != nil {
		return err
	}
	if err := work(); err != nil {
		return err
	}
	return together(sites, func(s *site) error { return s.stack.down(ctx) })
}

// together calls f for all sites at once.
func together(sites []*site, f func(*site) error) error {
	return kube.Concurrently(len(sites), func(i int) error { return inTurn(sites[i:i+1], 0, f) })
}
