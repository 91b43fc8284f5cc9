package cluster

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"kelp/internal/contract/config"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/snapshot"
	"kelp/internal/host/probe"
	"kelp/internal/host/state"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/lockfile"
)

// RestoreOptions say which of a snapshot's nodes come back on this host. By default all do.
type RestoreOptions struct {
	// Alone drops all but the node that saved the snapshot.
	Alone bool
	// Elsewhere names the nodes that are to join from other hosts.
	Elsewhere []string
	// Join is set to restore only the node that has the folder's name, which then joins.
	Join *Joining
}

// A restoredNode is one folder that a restore makes.
type restoredNode struct {
	// part is the node's name in the snapshot, which is "" for the one that saved it.
	part   string
	folder state.Cluster
	record state.Record
}

// A restoration is all that a restore has decided.
type restoration struct {
	// nodes has the command's own folder first, and then its further nodes.
	nodes []restoredNode
	// expected are the other nodes that keep their Nodes.
	expected []string
	notes    []string
}

func (r *restoration) note(format string, args ...any) {
	r.notes = append(r.notes, fmt.Sprintf(format, args...))
}

// chooseNodes returns the other nodes that come back on this host, and all that come back.
func chooseNodes(s *snapshot.Summary, o RestoreOptions) (here, expected []string, _ error) {
	for _, name := range o.Elsewhere {
		if name == s.Node {
			return nil, nil, fmt.Errorf("--skip-node: %s saved the snapshot, and so comes back on this host", name)
		} else if s.Others[name] == nil && !slices.Contains(s.OtherNodes, name) {
			return nil, nil, fmt.Errorf("--skip-node: the snapshot has no node %q; its other nodes are: %s", name, listOrNone(s.OtherNodes))
		}
	}
	if !o.Alone {
		here = slices.DeleteFunc(s.Saved(), func(name string) bool { return slices.Contains(o.Elsewhere, name) })
	}
	if len(here) >= config.MaxNodes {
		return nil, nil, fmt.Errorf("it has %d nodes, and a host runs at most %d; name those that are to join from other hosts with --skip-node", len(here)+1, config.MaxNodes)
	}
	return here, slices.Concat(here, o.Elsewhere), nil
}

func listOrNone(names []string) string {
	if len(names) == 0 {
		return "none"
	}
	return strings.Join(names, ", ")
}

// addWorkers makes the named nodes further nodes of the restored cluster. Each keeps its
// name, which its volumes and pods refer to, whatever its folder is called.
func (r *restoration) addWorkers(s *snapshot.Summary, names []string, given Settings, caps probe.Capabilities) error {
	first := r.nodes[0]
	if len(names) == 0 {
		return nil
	} else if given.Nodes > 0 && given.Nodes <= len(names) {
		return fmt.Errorf("--nodes: the snapshot has %d nodes for this host; leave some out with --skip-node, or all but one with --other-nodes=false", len(names)+1)
	}
	cfg := &r.nodes[0].record.Config
	cfg.Nodes = cfg.Nodes.Resized(max(cfg.Nodes.Count, len(names)+1))
	// The saved labels and taints were one host's, and the other Nodes have their own.
	if own := s.Config.SettingsOf(0); own.HasLabelsOrTaints() && (given.File == nil || !given.File.HasLabelsOrTaints() && len(given.File.Nodes.Each) == 0) {
		cfg.NodeSettings, cfg.Nodes.Each = config.NodeSettings{}, make([]config.NodeSettings, cfg.Nodes.Count)
		cfg.Nodes.Each[0] = own
	}
	folders, err := siblingNames(first.folder, cfg.Nodes.Count)
	if err != nil {
		return err
	}
	free := slices.DeleteFunc(slices.Clone(folders), func(f state.Cluster) bool { return slices.Contains(names, f.Name) })
	for _, name := range names {
		folder := state.Cluster{Home: first.folder.Home, Name: name}
		if !slices.Contains(folders, folder) {
			folder, free = free[0], free[1:]
			r.note("the node %s comes back as a worker on this host, where --name calls it %s", name, folder.Name)
		}
		if err := r.addJoiner(s, name, folder, &state.Joined{Worker: true, Parent: first.folder.Name}, s.CA, caps); err != nil {
			return fmt.Errorf("node %s: %w", name, err)
		}
	}
	r.note("the cluster has %d nodes on this host, so a later --config must say nodes: %[1]d", cfg.Nodes.Count)
	return nil
}

// addJoiner adds a node that joins at its first start.
func (r *restoration) addJoiner(s *snapshot.Summary, name string, folder state.Cluster, joined *state.Joined, ca []byte, caps probe.Capabilities) (err error) {
	record := state.Record{
		Name: folder.Name, Created: time.Now().UTC().Truncate(time.Second), Addresses: s.Addresses, CA: ca, Kubernetes: s.Kubernetes, Joined: joined,
		Node: state.NodeRecord{MachineID: newMachineID(), Snapshotter: caps.Snapshotter()},
	}
	if name != folder.Name {
		record.Origin = name
	}
	var notes []string
	if record.Node.IDs, notes, err = judgeContents(s, s.Others[name], caps); err != nil {
		return err
	}
	for _, note := range notes {
		r.note("node %s: %s", name, note)
	}
	r.nodes = append(r.nodes, restoredNode{name, folder, record})
	return nil
}

// decideJoin is decideRestore for one node, which joins a cluster that was restored without it.
func decideJoin(c state.Cluster, s *snapshot.Summary, j *Joining, caps probe.Capabilities) (*restoration, error) {
	if s.Others[c.Name] == nil {
		return nil, fmt.Errorf("it has no files of a node %q that could join; give --name one of these: %s", c.Name, listOrNone(s.Saved()))
	}
	r := new(restoration)
	ca := pki.CertPEM(j.Token.CA)
	if err := r.addJoiner(s, c.Name, c, &state.Joined{Worker: !j.Token.ControlPlane}, ca, caps); err != nil {
		return nil, err
	}
	return r, errors.Join(checkManifest(c.Home, s.Manifest), r.checkRoom(s, caps))
}

// waitingHome is where a restored cluster has its further nodes until it first starts. So
// one rename makes the whole cluster appear.
func waitingHome(c state.Cluster) state.Home { return state.Home(filepath.Join(c.Dir(), "restored")) }

// placeWaiting moves a restored cluster's further nodes beside it.
func placeWaiting(ctx context.Context, c state.Cluster) error {
	home := waitingHome(c)
	if _, err := os.Lstat(string(home)); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	lock, err := lockfile.Wait(ctx, filepath.Join(c.Dir(), "restored.lock"), lockfile.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Close()
	waiting, err := home.Clusters()
	for _, node := range waiting {
		if err == nil {
			err = place(node, state.Cluster{Home: c.Home, Name: node.Name})
		}
	}
	if err != nil {
		return fmt.Errorf("add the snapshot's other nodes: %w", err)
	}
	return errors.Join(os.RemoveAll(string(home)), os.RemoveAll(lock.Name()), atomicfile.SyncDir(c.Dir()))
}
