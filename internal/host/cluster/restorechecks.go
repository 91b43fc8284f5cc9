package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"kelp/internal/contract/config"
	"kelp/internal/contract/snapshot"
	"kelp/internal/host/probe"
	"kelp/internal/host/sandbox/userns"
	"kelp/internal/host/state"
	"kelp/internal/sys/untrusted"
	"kelp/internal/sys/version"
)

// judge is decideRestore on this host. A cluster of that name is the last
// obstacle that it reports, so that nobody deletes one for a file that is refused.
func judge(ctx context.Context, c state.Cluster, s *snapshot.Summary, given Settings, o RestoreOptions) (r *restoration, err error) {
	if err := c.CheckOwn(); err != nil {
		return nil, err
	}
	caps := probe.Probe(ctx, c.Home.Temp())
	if c.Exists() {
		caps.FreeBytes = 0 // Its deletion will make room.
	} else if err := probe.Refusal(caps.Checks()); err != nil {
		return nil, fmt.Errorf("%w\nFor the whole report: kelp doctor", err)
	}
	if o.Join != nil {
		r, err = decideJoin(c, s, o.Join, caps)
	} else {
		r, err = decideRestore(c, s, given, o, caps)
	}
	if err == nil {
		err = checkSiblingNames(c, r.nodes[0].record.Config.Nodes.Count)
	}
	if err != nil {
		return nil, err
	}
	for _, node := range r.nodes {
		if node.folder.Exists() {
			return nil, errExists(node.folder)
		}
	}
	return r, nil
}

func errExists(c state.Cluster) error {
	return fmt.Errorf("the file is sound, but cluster %q exists; run %s first, or restore under another --name", c.Name, Command(c, "delete"))
}

// decideRestore returns the records of the restored cluster, and what the user
// should know of it.
func decideRestore(c state.Cluster, s *snapshot.Summary, settings Settings, o RestoreOptions, caps probe.Capabilities) (*restoration, error) {
	record := state.Record{
		Name: c.Name, Created: time.Now().UTC().Truncate(time.Second),
		Addresses: s.Addresses, CA: s.CA, Kubernetes: s.Kubernetes,
		Node: state.NodeRecord{MachineID: s.MachineID, Snapshotter: caps.Snapshotter()},
	}
	here, expected, err := chooseNodes(s, o)
	if err = errors.Join(checkManifest(c.Home, s.Manifest), err); err != nil {
		return nil, err
	}
	r, saved := &restoration{expected: expected}, s.Config
	if len(here) > 0 {
		saved.Nodes = config.Nodes{} // addWorkers sets them.
	}
	if record.Config, r.notes, err = restoredSettings(c, saved, settings); err != nil {
		return nil, err
	}
	if err := checkFixed(c, record.Addresses, record.Config.Network); err != nil {
		return nil, err
	}
	if s.Node != c.Name {
		record.Origin = s.Node
		r.note("the node keeps the name %s, which its volumes and pods refer to", s.Node)
	}
	var notes []string
	if record.Node.IDs, notes, err = judgeContents(s, &s.Contents, caps); err != nil {
		return nil, err
	}
	r.nodes, r.notes = []restoredNode{{"", c, record}}, append(r.notes, notes...)
	if s.Format == 1 {
		r.note("the snapshot is from a kelp that saved no images, so load yours again")
	}
	if dropped := slices.DeleteFunc(slices.Clone(s.OtherNodes), func(name string) bool { return slices.Contains(expected, name) }); len(dropped) > 0 {
		r.note("the cluster comes back without %s and their volumes", strings.Join(dropped, ", "))
	}
	if len(o.Elsewhere) > 0 {
		r.note("the cluster waits for %s; on a host that lacks a node's data, add --name NODE --snapshot FILE to kelp join", strings.Join(o.Elsewhere, ", "))
	}
	if err := r.addWorkers(s, here, settings, caps); err != nil {
		return nil, err
	}
	return r, r.checkRoom(s, caps)
}

// judgeContents returns the IDs with which one node comes back, and what the user should know of it.
func judgeContents(s *snapshot.Summary, c *snapshot.Contents, caps probe.Capabilities) (ids userns.IDs, notes []string, _ error) {
	switch ids = caps.UsableIDs(); {
	case ids.Single() && max(c.UID.ID, c.GID.ID) > 0:
		notes = append(notes, "this cluster has a single ID, so all the volumes' files are yours, whoever owned them")
	case ids.Single():
	case s.Volumes && c.Machine.SingleID && (c.HasFiles || c.Claims > 0):
		ids = ids.Own()
		notes = append(notes, "the volumes come from a node with a single ID and have no owners, so this one has a single ID too")
	case c.UID.ID >= ids.UIDs.Size():
		return ids, nil, tooFewIDs("UID", c.UID, ids.UIDs, "/etc/subuid")
	case c.GID.ID >= ids.GIDs.Size():
		return ids, nil, tooFewIDs("GID", c.GID, ids.GIDs, "/etc/subgid")
	}
	if !s.Volumes && c.Claims > 0 {
		notes = append(notes, fmt.Sprintf("the snapshot was saved without volumes, so its claims (%d) are empty", c.Claims))
	}
	switch names := strings.Join(c.LoadedImages, ", "); {
	case names != "" && !s.Images:
		notes = append(notes, "the snapshot was saved without images, so load these again: "+names)
	case names != "" && !c.ImagesFit():
		notes = append(notes, fmt.Sprintf("the snapshot's images are for %s, so load these for this machine: %s", c.Machine.Architecture, names))
	}
	for _, warning := range c.Warnings {
		notes = append(notes, "when the snapshot was saved, "+warning)
	}
	return ids, notes, nil
}

func checkManifest(home state.Home, m snapshot.Manifest) error {
	if err := state.CheckKubernetes(m.Kubernetes, version.Kubernetes, true); err != nil {
		return err
	}
	cfg, v4, v6 := portable(m.Config), m.Addresses.IPv4, m.Addresses.IPv6
	cfg.Network.Ranges = config.Ranges{PodCIDR: v4.Pods, ServiceCIDR: v4.Services, NodeCIDR: v4.Nodes}
	cfg.Network.IPv6 = config.Ranges{PodCIDR: v6.Pods, ServiceCIDR: v6.Services, NodeCIDR: v6.Nodes}
	_, err := home.Cluster(m.Node)
	if err = errors.Join(err, cfg.Validate()); err != nil {
		return fmt.Errorf("its settings are not valid: %s", untrusted.Text(err.Error()))
	}
	return nil
}

func (r *restoration) checkRoom(s *snapshot.Summary, caps probe.Capabilities) error {
	var need int64
	for _, node := range r.nodes {
		// An image is also copied into the store, and unpacked.
		need += s.Of(node.part).Bytes + 2*s.Of(node.part).ImageBytes
	}
	// Each further node unpacks the cluster's images too.
	need += int64(len(r.nodes)-1) * s.ImageBytes
	// Some network file systems report no size at all.
	if caps.FreeBytes > 0 && uint64(need) > caps.FreeBytes {
		return fmt.Errorf("it needs %d MiB, and %s has %d MiB free; make room, or set KELP_HOME to a folder on another disk", need>>20, caps.Folder, caps.FreeBytes>>20)
	}
	return nil
}

func tooFewIDs(kind string, need snapshot.Owner, have userns.Map, grants string) error {
	return fmt.Errorf("its file %.200q uses %s %d, and your subordinate IDs reach only %d; ask the admin for %d more in %s",
		need.File, kind, need.ID, have.Size()-1, need.ID-have.Size()+1, grants)
}
