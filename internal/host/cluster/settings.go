package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"kelp/internal/contract/config"
	"kelp/internal/host/sandbox"
	"kelp/internal/host/state"
)

// Settings are what the user gave to one kelp up. What they leave out stays as
// it was when the cluster last started.
type Settings struct {
	// File, if set, replaces all earlier settings.
	File *config.Config
	// Mounts add to the others, and replace one at the same path in the node.
	Mounts []config.Mount
	// Unmounts are the paths of mounts to remove, in the node or else on the host.
	Unmounts         []string
	PublishAddress   netip.Addr
	AdvertiseAddress netip.Addr
	Nodes            int
	// Registry, if set, turns the cluster's registry on or off.
	Registry *bool
}

func (s Settings) apply(c state.Cluster, earlier config.Config) (config.Config, error) {
	cfg := earlier
	if s.File != nil {
		cfg = *s.File
	}
	var err error
	if cfg.Mounts, err = s.changeMounts(cfg.Mounts, earlier.Mounts); err != nil {
		return cfg, err
	}
	if s.PublishAddress.IsValid() {
		cfg.Network.PublishAddress = s.PublishAddress
	}
	cfg.AdvertiseAddress = cmp.Or(s.AdvertiseAddress, cfg.AdvertiseAddress)
	if s.Nodes > 0 {
		cfg.Nodes = cfg.Nodes.Resized(s.Nodes)
	}
	if s.Registry != nil {
		cfg.Registry.Enabled = *s.Registry
	}
	// Images' names have the port, so it stays.
	if cfg.Registry.Port = cmp.Or(cfg.Registry.Port, earlier.Registry.Port); cfg.Registry.Enabled && cfg.Registry.Port == 0 {
		cfg.Registry.Port = freeRegistryPort(c, firstRegistryPort)
	}
	if err := cfg.Validate(); err != nil {
		return cfg, err
	}
	err = sandbox.CheckMounts(cfg.Mounts, string(c.Home))
	if bad, ok := errors.AsType[*sandbox.MountError](err); ok && s.File == nil && !slices.Contains(s.Mounts, bad.Mount) {
		err = fmt.Errorf("%w; the mount is from the last start, and --unmount %s removes it", err, bad.Mount.Node)
	}
	return cfg, err
}

// changeMounts applies the flags to mounts, and keeps the order of those that stay.
func (s Settings) changeMounts(mounts, earlier []config.Mount) ([]config.Mount, error) {
	known := slices.Concat(mounts, earlier)
	mounts = slices.Clone(mounts)
	for _, path := range s.Unmounts {
		named := namedBy(path, known)
		if !slices.ContainsFunc(known, named) {
			var all []string
			for _, m := range mounts {
				all = append(all, m.String())
			}
			return nil, fmt.Errorf("--unmount %s: there is no such mount; the cluster has: %s", path, cmp.Or(strings.Join(all, ", "), "none"))
		}
		mounts = slices.DeleteFunc(mounts, named)
	}
	// Two flags for one path both stay, for Validate to refuse.
	replaced := map[string]bool{}
	for _, m := range s.Mounts {
		if i := slices.IndexFunc(mounts, func(old config.Mount) bool { return old.Node == m.Node }); i >= 0 && !replaced[m.Node] {
			mounts[i] = m
		} else {
			mounts = append(mounts, m)
		}
		replaced[m.Node] = true
	}
	if len(mounts) == 0 {
		return nil, nil
	}
	return mounts, nil
}

// namedBy tells the mounts that --unmount means by path.
func namedBy(path string, known []config.Mount) func(config.Mount) bool {
	inNode := func(m config.Mount) bool { return m.Node == path }
	if slices.ContainsFunc(known, inNode) {
		return inNode
	}
	return func(m config.Mount) bool { return m.Host == path }
}

// noteDroppedMounts names the mounts that a config file has ended unasked.
func (s Settings) noteDroppedMounts(earlier, now config.Config, p Progress) {
	for _, m := range earlier.Mounts {
		asked := slices.ContainsFunc(s.Unmounts, func(path string) bool { return namedBy(path, earlier.Mounts)(m) })
		if !asked && !slices.ContainsFunc(now.Mounts, func(kept config.Mount) bool { return kept.Node == m.Node }) {
			p.Note(fmt.Sprintf("the mount %s is not in the config file, and is dropped: pods now find the node's own %s; to keep it, run kelp down and add --mount %[1]s", m, m.Node))
		}
	}
}
