package cluster

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"kelp/internal/contract/config"
	"kelp/internal/contract/member"
	"kelp/internal/contract/snapshot"
	"kelp/internal/host/probe"
	"kelp/internal/host/sandbox/userns"
	"kelp/internal/host/scratch"
	"kelp/internal/host/state"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/lockfile"
	"kelp/internal/sys/untrusted"
	"kelp/internal/sys/version"
)

// ExtractEntry is the first argument of a process that must call Extract.
const ExtractEntry = "internal-extract"

// Restored is a cluster that has been made from a snapshot.
type Restored struct {
	// Settings are those to start it with.
	Settings Settings

	cluster state.Cluster
	file    *os.File
	size    int64
	summary *snapshot.Summary
}

// RestoreSnapshot makes a stopped cluster or node from a snapshot. Whatever happens, it
// is then whole or absent. The caller closes the result, which closes f.
func RestoreSnapshot(ctx context.Context, c state.Cluster, f *os.File, given Settings, o RestoreOptions, p DetailedProgress) (*Restored, error) {
	r := &Restored{cluster: c, file: f}
	if err := r.restore(ctx, given, o, p); err != nil {
		f.Close()
		if errors.Is(err, context.Cause(ctx)) {
			return nil, context.Cause(ctx)
		}
		return nil, fmt.Errorf("cannot restore %s, and nothing was changed: %w", f.Name(), err)
	}
	return r, nil
}

func (r *Restored) content(ctx context.Context) *metered {
	return &metered{ctx: ctx, r: io.NewSectionReader(r.file, 0, r.size), size: r.size}
}

func (r *Restored) restore(ctx context.Context, given Settings, o RestoreOptions, p DetailedProgress) error {
	info, err := r.file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return errors.New("it is not a regular file")
	}
	r.size = info.Size()
	var decided *restoration
	content := r.content(ctx)
	if err := content.during(p, "Checking "+r.file.Name(), func() (err error) {
		if r.summary, err = snapshot.Verify(content); err == nil {
			decided, err = judge(ctx, r.cluster, r.summary, given, o)
		}
		return err
	}); err != nil {
		return err
	}
	content = r.content(ctx)
	if err := content.during(p, "Restoring the "+decided.nodes[0].record.Noun(), func() error { return decided.build(ctx, content, p) }); err != nil {
		return err
	}
	noteAll(p, decided.notes)
	if r.Settings = given; o.Join == nil {
		r.Settings = Settings{File: &decided.nodes[0].record.Config}
	}
	return nil
}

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

// Close closes the snapshot's file.
func (r *Restored) Close() { r.file.Close() }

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

// build makes the cluster's folder aside, and renames it into place.
func (r *restoration) build(ctx context.Context, content io.Reader, p Progress) error {
	c := r.nodes[0].folder
	sweep(ctx, c.Home, p)
	stage, err := scratch.Reserve(ctx, c.Home.Temp(), "restoring-"+c.Name)
	if err != nil {
		return err
	}
	defer func() {
		if err := removeScratch(context.WithoutCancel(ctx), stage); err != nil {
			p.Note(err.Error())
		}
	}()

	staged := state.Cluster{Home: state.Home(stage.Path), Name: c.Name}
	places, ids, err := r.stage(staged)
	if err != nil {
		return err
	}
	var stderr bytes.Buffer
	argument, _ := json.Marshal(places) // Strings cannot fail.
	cmd := userns.Command(ExtractEntry, string(argument))
	// With the lock, a child that outlives this process keeps its folder.
	cmd.Stdin, cmd.Stderr, cmd.ExtraFiles = content, &stderr, []*os.File{stage.Lock}
	if err := userns.Start(cmd, ids); err != nil {
		return fmt.Errorf("create a user namespace: %w", err)
	}
	switch err := cmd.Wait(); {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case err != nil && stderr.Len() > 0:
		return errors.New(untrusted.Text(strings.TrimSpace(stderr.String())))
	case err != nil:
		return fmt.Errorf("unpack it: %w", err)
	}
	return place(staged, c)
}

// stage makes each node's folder but for its data, and returns IDs that cover all of theirs.
func (r *restoration) stage(staged state.Cluster) (places snapshot.Places, ids userns.IDs, _ error) {
	places = snapshot.Places{Nodes: map[string]snapshot.Place{}, Expected: r.expected}
	for i, node := range r.nodes {
		folder, own := staged, node.record.Node.IDs
		if i > 0 {
			folder = state.Cluster{Home: waitingHome(staged), Name: node.folder.Name}
		}
		if i == 0 || !own.Single() {
			ids = own
		}
		places.Nodes[node.part] = snapshot.Place{Data: folder.Node().Data(), KeepOwners: !own.Single()}
		err := errors.Join(os.MkdirAll(string(folder.Node()), 0o700), os.Mkdir(folder.Node().Data(), 0o755), folder.Save(&node.record))
		if node.part == "" {
			places.Registry = folder.Registry().Dir
		} else if err == nil {
			// With none, a node that has a record would take its key for lost.
			err = folder.Node().SaveKey(member.NewKey())
		}
		if err != nil {
			return places, ids, err
		}
	}
	return places, ids, nil
}

// place renames a staged cluster to c, unless another command has made that.
func place(staged, c state.Cluster) error {
	lock, err := tryLock(c)
	if err == nil {
		defer lock.Close()
	}
	if errors.Is(err, lockfile.ErrHeld) || c.Exists() {
		return errExists(c)
	} else if err != nil {
		return err
	}
	// It holds only the lock, and what a start that was killed early left.
	if err := os.RemoveAll(c.Dir()); err != nil {
		return err
	}
	return atomicfile.Rename(staged.Dir(), c.Dir())
}

// Extract is the child's half of a restore, given the argument after ExtractEntry.
func Extract(content io.Reader, argument string) error {
	var places snapshot.Places
	if err := json.Unmarshal([]byte(argument), &places); err != nil {
		return err
	}
	syscall.Umask(0o022)
	return snapshot.Extract(content, places)
}
