package cluster

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"slices"

	"kelp/internal/contract/config"
	"kelp/internal/contract/setup"
	"kelp/internal/host/state"
)

// maxManifests bounds the bytes of all of a config's manifests.
const maxManifests = 32 << 20

// readManifests returns the objects of files, and of the manifests directly in folders.
func readManifests(paths []string) (objects []setup.Object, _ error) {
	left := int64(maxManifests)
	for _, path := range paths {
		files := []string{path}
		if entries, err := os.ReadDir(path); err == nil {
			files = nil
			for _, entry := range entries {
				if !entry.IsDir() && entry.Name()[0] != '.' && slices.Contains([]string{".yaml", ".yml", ".json"}, filepath.Ext(entry.Name())) {
					files = append(files, filepath.Join(path, entry.Name()))
				}
			}
		}
		for _, file := range files {
			if info, err := os.Stat(file); err != nil {
				return nil, fmt.Errorf("manifests: %w", err)
			} else if left -= info.Size(); !info.Mode().IsRegular() || left < 0 {
				return nil, fmt.Errorf("manifests: %s is not a regular file, or brings the manifests to more than %d MiB", file, maxManifests>>20)
			}
			data, err := os.ReadFile(file)
			if err != nil {
				return nil, fmt.Errorf("manifests: %w", err)
			}
			more, err := setup.Parse(file, data)
			if err != nil {
				return nil, err
			}
			objects = append(objects, more...)
		}
	}
	return objects, nil
}

// checkManifests finds what faults it can in those of a new config, before anything changes.
func (s Settings) checkManifests() error {
	if s.File == nil {
		return nil
	}
	_, err := readManifests(s.File.Manifests)
	return err
}

// applyManifestsFirst applies a new config's manifests to a running cluster before any
// setting changes, so that a fault in one leaves the cluster as it was.
func (n *runningNode) applyManifestsFirst(ctx context.Context, s Settings, p Progress) error {
	if s.File == nil || len(s.File.Manifests) == 0 {
		return nil
	}
	objects, err := readManifests(s.File.Manifests)
	if err == nil {
		err = sendSetup(ctx, n.cluster, setup.Request{Registry: n.config.Registry, Objects: objects}, p)
	}
	n.hasManifests = err == nil
	return err
}

func sendSetup(ctx context.Context, c state.Cluster, request setup.Request, p Progress) error {
	done := p.Step("Applying the config to the cluster")
	err := runKube(ctx, c, setup.Command, setup.Format.Input(request), io.Discard)
	if err == nil {
		done()
	}
	return err
}

// setUp gives a cluster's API what its config asks for. old is the record before this kelp up, if there was one.
func setUp(ctx context.Context, n runningNode, old *state.Record, s Settings, p Progress) error {
	c, cfg := n.cluster, n.config
	if !needsSetup(cfg) && (old == nil || !needsSetup(old.Config)) {
		return nil
	}
	record, err := load(c)
	if err != nil {
		return err
	} else if role := record.Role(); role.IsWorker() {
		if !role.IsSibling() && old != nil && !reflect.DeepEqual(old.Config.SettingsOf(0), cfg.SettingsOf(0)) {
			p.Note("a worker gets its labels and taints as it joins; kubectl label and kubectl taint change them")
		}
		return nil
	}
	request := setup.Request{Registry: cfg.Registry, Nodes: map[string]config.NodeSettings{c.NodeName(record): cfg.SettingsOf(0)}}
	siblings, _ := siblingNames(c, cfg.Nodes.Count) // They have started under those names.
	for i, sibling := range siblings {
		request.Nodes[nodeNameOf(sibling)] = cfg.SettingsOf(i + 1)
	}
	if !n.hasManifests {
		request.Objects, err = readManifests(cfg.Manifests)
	}
	if err == nil {
		err = sendSetup(ctx, c, request, p)
	}
	// A cluster must come back after a reboot, whatever has become of its manifests.
	if err != nil && s.File == nil && len(cfg.Manifests) > 0 && ctx.Err() == nil {
		p.Note(fmt.Sprintf("the manifests of the last --config were not applied: %v", err))
		request.Objects = nil
		return sendSetup(ctx, c, request, p)
	}
	return err
}

func needsSetup(cfg config.Config) bool {
	return cfg.Registry.Enabled || len(cfg.Manifests) > 0 || cfg.HasLabelsOrTaints() || slices.ContainsFunc(cfg.Nodes.Each, config.NodeSettings.HasLabelsOrTaints)
}

// firstRegistryPort is the one in kind's guide.
const firstRegistryPort = 5001

// freeRegistryPort returns the first from a port up that is free. It passes over the ports
// of the user's other clusters, which may be down.
func freeRegistryPort(c state.Cluster, from uint16) uint16 {
	var taken []uint16
	others, _ := c.Home.Clusters()
	for _, other := range others {
		if r, _ := other.Load(); r != nil && other != c && r.Parent() != c.Name {
			taken = append(taken, r.Config.Registry.Port)
		}
	}
	for port := from; port >= from && port-from < 1000; port++ {
		if l, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err == nil && l.Close() == nil && !slices.Contains(taken, port) {
			return port
		}
	}
	return from // The keeper says what is wrong with it.
}
