package cluster

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"kelp/internal/contract/config"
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

// RestoreSnapshot makes a stopped cluster from a snapshot. Whatever happens, the
// cluster is then whole or absent. The caller closes the result, which closes f.
func RestoreSnapshot(ctx context.Context, c state.Cluster, f *os.File, given Settings, p DetailedProgress) (*Restored, error) {
	r := &Restored{cluster: c, file: f}
	if err := r.restore(ctx, given, p); err != nil {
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

func (r *Restored) restore(ctx context.Context, given Settings, p DetailedProgress) error {
	info, err := r.file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return errors.New("it is not a regular file")
	}
	r.size = info.Size()
	var record state.Record
	var notes []string
	content := r.content(ctx)
	if err := content.during(p, "Checking "+r.file.Name(), func() (err error) {
		if r.summary, err = snapshot.Verify(content); err == nil {
			record, notes, err = judge(ctx, r.cluster, r.summary, given)
		}
		return err
	}); err != nil {
		return err
	}
	content = r.content(ctx)
	if err := content.during(p, "Restoring the cluster", func() error { return buildFolder(ctx, r.cluster, &record, content, p) }); err != nil {
		return err
	}
	for _, note := range notes {
		p.Note(note)
	}
	r.Settings = Settings{File: &record.Config}
	return nil
}

// judge is decideRestore on this host. A cluster of that name is the last
// obstacle that it reports, so that nobody deletes one for a file that is refused.
func judge(ctx context.Context, c state.Cluster, s *snapshot.Summary, given Settings) (state.Record, []string, error) {
	if err := c.CheckOwn(); err != nil {
		return state.Record{}, nil, err
	}
	caps := probe.Probe(ctx, c.Home.Temp())
	if c.Exists() {
		caps.FreeBytes = 0 // Its deletion will make room.
	} else if err := probe.Refusal(caps.Checks()); err != nil {
		return state.Record{}, nil, fmt.Errorf("%w\nFor the whole report: kelp doctor", err)
	}
	record, notes, err := decideRestore(c, s, given, caps)
	if err == nil && c.Exists() {
		err = errExists(c)
	}
	return record, notes, err
}

// Close closes the snapshot's file.
func (r *Restored) Close() { r.file.Close() }

func errExists(c state.Cluster) error {
	return fmt.Errorf("the file is sound, but cluster %q exists; run %s first, or restore under another --name", c.Name, Command(c, "delete"))
}

// decideRestore returns the record of the restored cluster, and what the user
// should know of it.
func decideRestore(c state.Cluster, s *snapshot.Summary, settings Settings, caps probe.Capabilities) (state.Record, []string, error) {
	r := state.Record{
		Name: c.Name, Created: time.Now().UTC().Truncate(time.Second),
		Addresses: s.Addresses, CA: s.CA, Kubernetes: s.Kubernetes,
		Node: state.NodeRecord{MachineID: s.MachineID, IDs: caps.UsableIDs(), Snapshotter: caps.Snapshotter()},
	}
	if err := errors.Join(checkManifest(c.Home, s.Manifest), checkRoom(s, caps)); err != nil {
		return r, nil, err
	}
	cfg, notes, err := restoredSettings(c, s.Config, settings)
	if err == nil {
		err = checkFixed(c, r.Addresses, cfg.Network)
	}
	if r.Config = cfg; err != nil {
		return r, nil, err
	}
	if s.Node != c.Name {
		r.Origin = s.Node
		notes = append(notes, fmt.Sprintf("the node keeps the name %s, which its volumes and pods refer to", s.Node))
	}
	switch ids := r.Node.IDs; {
	case ids.Single() && max(s.UID.ID, s.GID.ID) > 0:
		notes = append(notes, "this cluster has a single ID, so all the volumes' files are yours, whoever owned them")
	case ids.Single():
	case s.Volumes && s.SingleID && (s.HasFiles || s.Claims > 0):
		r.Node.IDs = ids.Own()
		notes = append(notes, "the volumes come from a cluster with a single ID and have no owners, so this one has a single ID too")
	case s.UID.ID >= ids.UIDs.Size():
		return r, nil, tooFewIDs("UID", s.UID, ids.UIDs, "/etc/subuid")
	case s.GID.ID >= ids.GIDs.Size():
		return r, nil, tooFewIDs("GID", s.GID, ids.GIDs, "/etc/subgid")
	}
	if len(s.OtherNodes) > 0 {
		notes = append(notes, fmt.Sprintf("the cluster comes back as the node %s alone, without %s and their volumes", s.Node, strings.Join(s.OtherNodes, ", ")))
	}
	if !s.Volumes && s.Claims > 0 {
		notes = append(notes, fmt.Sprintf("the snapshot was saved without volumes, so its claims (%d) are empty", s.Claims))
	}
	switch names := strings.Join(s.LoadedImages, ", "); {
	case s.Format == 1:
		notes = append(notes, "the snapshot is from a kelp that saved no images, so load yours again")
	case names != "" && !s.Images:
		notes = append(notes, "the snapshot was saved without images, so load these again: "+names)
	case names != "" && !s.ImagesFit():
		notes = append(notes, fmt.Sprintf("the snapshot's images are for %s, so load these for this machine: %s", s.Architecture, names))
	}
	for _, warning := range s.Warnings {
		notes = append(notes, "when the snapshot was saved, "+warning)
	}
	return r, notes, nil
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

func checkRoom(s *snapshot.Summary, caps probe.Capabilities) error {
	// An image is also copied into the store, and unpacked.
	need := s.Bytes + 2*s.ImageBytes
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

// buildFolder makes the cluster's folder aside, and renames it into place.
func buildFolder(ctx context.Context, c state.Cluster, record *state.Record, content io.Reader, p Progress) error {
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
	data := staged.Node().Data()
	if err := errors.Join(os.MkdirAll(string(staged.Node()), 0o700), os.Mkdir(data, 0o755)); err != nil {
		return err
	}
	if err := staged.Save(record); err != nil {
		return err
	}
	var stderr bytes.Buffer
	cmd := userns.Command(ExtractEntry, data, strconv.FormatBool(!record.Node.IDs.Single()))
	// With the lock, a child that outlives this process keeps its folder.
	cmd.Stdin, cmd.Stderr, cmd.ExtraFiles = content, &stderr, []*os.File{stage.Lock}
	if err := userns.Start(cmd, record.Node.IDs); err != nil {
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

// Extract is the child's half of a restore, given the arguments after ExtractEntry.
func Extract(content io.Reader, data, keepOwners string) error {
	syscall.Umask(0o022)
	return snapshot.Extract(content, data, keepOwners == strconv.FormatBool(true))
}
