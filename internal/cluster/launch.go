package cluster

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"time"

	"kelp/internal/borrow"
	"kelp/internal/config"
	"kelp/internal/host"
	"kelp/internal/image/registry"
	"kelp/internal/keeper"
	"kelp/internal/net/addrs"
	"kelp/internal/payload"
	"kelp/internal/plan"
	"kelp/internal/state"
)

// launch decides how the cluster will run, and starts its keeper. It holds the
// lock, and writes no record before every check has passed.
func launch(ctx context.Context, c state.Cluster, lock *os.File, s Settings, p Progress) (*keeper.Child, error) {
	old, err := c.Load()
	if err != nil {
		return nil, err
	}
	var earlier config.Config
	if old != nil {
		earlier = old.Config
	}
	cfg, err := s.apply(c, earlier)
	if err != nil {
		return nil, err
	}

	standing, err := findStanding(ctx, c, old, s, cfg, p)
	if err != nil {
		return nil, err
	}

	done := p.Step("Checking the host")
	sweep(ctx, c.Home, p)
	caps := host.Probe(ctx, c.Home.Temp())
	checks := checksFor(c, old, caps)
	if err := host.Refusal(checks); err != nil {
		return nil, fmt.Errorf("%w\nFor the whole report: kelp doctor", err)
	}
	hostRanges, err := host.Ranges()
	if err != nil {
		return nil, err
	}
	record, err := decide(c, old, cfg, caps, hostRanges)
	if err != nil {
		return nil, err
	}
	if err := choosePort(&record, cfg, standing.address, p); err != nil {
		return nil, err
	}
	files, registryNotes, err := registry.Files(ctx, cfg.Images, os.Environ())
	if err != nil {
		return nil, err
	}
	loan, err := borrow.For(cfg)
	if err != nil {
		return nil, err
	}
	done()

	programs, err := unpack(ctx, c.Home, p)
	if err != nil {
		return nil, err
	}
	defer programs.Lock.Close()
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	if err := standing.take(ctx, &record, cfg, p); err != nil {
		return nil, err
	}
	abroad, err := takeForeignStanding(ctx, c, &record, s.Bootstrap, cfg, programs.Dir, hostRanges, p)
	if err != nil {
		return nil, err
	}
	if err := c.Save(&record); err != nil {
		return nil, err
	}
	node := plan.Node{
		Cluster: c.NodeName(&record), Name: c.NodeName(&record), Addresses: record.Addresses, Config: cfg,
		UIDs: record.Node.IDs.UIDs.Size(), GIDs: record.Node.IDs.GIDs.Size(), Snapshotter: record.Node.Snapshotter,
		Cgroups:   caps.Cgroups.Controllers,
		WasUp:     len(record.CA) > 0,
		Allowance: caps.Allowance,
		MoreIDs:   caps.MoreIDs(cfg.UserNamespaces),
	}
	mesh, err := standing.settle(&record, &node)
	if err != nil {
		return nil, err
	}
	all := hostFiles(&node, record.Node.MachineID)
	maps.Copy(all, files)
	maps.Copy(all, loan.Files)
	node.Borrowed = loan.Mounts
	foreignNotes := abroad.settle(&record, &node, all)
	return keeper.Start(ctx, keeper.Launch{
		Cluster: c, Record: record, Plan: node, Mesh: mesh, Files: all, Payload: programs.Dir, CgroupSource: caps.Cgroups.Source,
		Notes: slices.Concat(host.Warnings(checks), overlapNotes(record.Addresses, hostRanges), registryNotes, loan.Notes, foreignNotes),
	}, lock, programs.Lock)
}

// decide returns the record of a new cluster, or checks that an old one can run
// with these settings on this host.
func decide(c state.Cluster, old *state.Record, cfg config.Config, caps host.Capabilities, hostRanges []netip.Prefix) (state.Record, error) {
	if old == nil {
		wanted := wantedAddresses(cfg.Network)
		if err := checkWanted(wanted, hostRanges); err != nil {
			return state.Record{}, err
		}
		addresses, err := addrs.Choose(wanted, hostRanges)
		machineID := make([]byte, 16)
		_, _ = rand.Read(machineID)
		return state.Record{
			Name: c.Name, Created: time.Now().UTC().Truncate(time.Second), Addresses: addresses,
			Node: state.NodeRecord{MachineID: hex.EncodeToString(machineID), IDs: caps.UsableIDs(), Snapshotter: caps.Snapshotter()},
		}, err
	}

	r := *old
	if err := checkFixed(c, r.Addresses, cfg.Network); err != nil {
		return r, err
	}
	var err error
	if r.Node.IDs, err = keepIDs(c, r.Node.IDs, caps); err != nil {
		return r, err
	}
	if r.Node.Snapshotter == "overlayfs" && !caps.Inside.Overlay.OK() {
		return r, fmt.Errorf("cluster %q keeps its images in overlays, which no longer work here: %s; move %s back to where they did, or use another --name", c.Name, caps.Inside.Overlay, c.Home)
	}
	return r, nil
}

// unpack makes sure that this kelp's programs are on disk.
func unpack(ctx context.Context, home state.Home, p Progress) (*payload.Unpacked, error) {
	archive, err := payload.Open("/proc/self/exe")
	if err != nil {
		return nil, err
	}
	defer archive.Close()
	done := func() {}
	programs, err := archive.Ensure(ctx, home.Payloads(), func() { done = p.Step("Unpacking Kubernetes") })
	if err == nil {
		done()
	}
	return programs, err
}
