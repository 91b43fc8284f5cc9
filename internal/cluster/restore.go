package cluster

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"kelp/internal/config"
	"kelp/internal/host"
	"kelp/internal/lockfile"
	"kelp/internal/snapshot"
	"kelp/internal/state"
	"kelp/internal/untrusted"
	"kelp/internal/userns"
	"kelp/internal/version"
)

// ExtractEntry is the first argument of a process that must call Extract.
const ExtractEntry = "internal-extract"

// RestoreSnapshot makes a stopped cluster from a snapshot. Whatever happens, the
// cluster is then whole or absent.
func RestoreSnapshot(ctx context.Context, c state.Cluster, file string, settings Settings, p Progress) error {
	if host.IsRealRoot() {
		return errors.New(host.RootRefusal.String())
	}
	// A FIFO would block.
	f, err := os.OpenFile(file, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	refuse := func(err error) error { return fmt.Errorf("cannot restore %s, and nothing was changed: %w", file, err) }
	info, err := f.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return refuse(errors.New("it is not a regular file"))
	}
	content := func() io.Reader { return cancellable{ctx, io.NewSectionReader(f, 0, info.Size())} }

	// The file is judged first, so that nobody deletes a cluster for a bad one.
	done := p.Step("Checking " + file)
	s, err := snapshot.Verify(content())
	if ctx.Err() != nil {
		return context.Cause(ctx)
	} else if err != nil {
		return refuse(err)
	}
	if c.Exists() {
		return refuse(errExists(c))
	}
	caps := host.Probe(ctx, c.Home.Temp())
	if err := host.Refusal(caps.Checks()); err != nil {
		return refuse(fmt.Errorf("%w\nFor the whole report: kelp doctor", err))
	}
	record, notes, err := decideRestore(c, s, settings, caps)
	if err != nil {
		return refuse(err)
	}
	done()

	done = p.Step("Restoring the cluster")
	if err := build(ctx, c, &record, content(), p); err != nil {
		return refuse(err)
	}
	done()
	for _, note := range notes {
		p.Note(note)
	}
	return nil
}

func errExists(c state.Cluster) error {
	return fmt.Errorf("the file is sound, but cluster %q exists; run %s first, or restore under another --name", c.Name, Command(c, "delete"))
}

// cancellable is a reader that ends with its context.
type cancellable struct {
	ctx context.Context
	r   io.Reader
}

func (c cancellable) Read(p []byte) (int, error) {
	if c.ctx.Err() != nil {
		return 0, context.Cause(c.ctx)
	}
	return c.r.Read(p)
}

// decideRestore returns the record of the restored cluster, and what the user
// should know of it.
func decideRestore(c state.Cluster, s *snapshot.Summary, settings Settings, caps host.Capabilities) (state.Record, []string, error) {
	r := state.Record{
		Name: c.Name, Created: time.Now().UTC().Truncate(time.Second),
		Addresses: s.Addresses, CA: s.CA,
		Node: state.NodeRecord{MachineID: s.MachineID, IDs: caps.UsableIDs(), Snapshotter: caps.Snapshotter()},
	}
	if err := errors.Join(checkManifest(c.Home, s.Manifest), checkRoom(s, caps)); err != nil {
		return r, nil, err
	}
	var err error
	if r.Config, err = settings.apply(c, portable(s.Config)); err == nil {
		err = checkFixed(c, r.Addresses, r.Config.Network)
	}
	if err != nil {
		return r, nil, err
	}
	var notes []string
	if s.Node != c.Name {
		r.Origin = s.Node
		notes = append(notes, fmt.Sprintf("the node keeps the name %s, which its volumes and pods refer to", s.Node))
	}
	switch ids := r.Node.IDs; {
	case ids.Single() && max(s.UID.ID, s.GID.ID) > 0:
		notes = append(notes, "this cluster has a single ID, so all the volumes' files are yours, whoever owned them")
	case ids.Single():
	case s.Volumes && s.SingleID:
		r.Node.IDs = ids.Own()
		notes = append(notes, "the volumes come from a cluster with a single ID and have no owners, so this one has a single ID too")
	case s.UID.ID >= ids.UIDs.Size():
		return r, nil, tooFewIDs("UID", s.UID, ids.UIDs, "/etc/subuid")
	case s.GID.ID >= ids.GIDs.Size():
		return r, nil, tooFewIDs("GID", s.GID, ids.GIDs, "/etc/subgid")
	}
	if left := config.Changed(r.Config, s.Config); len(left) > 0 && settings.File == nil {
		notes = append(notes, fmt.Sprintf("a snapshot's settings for its host are not restored, and these differ from it: %s; --config sets them", untrusted.Text(strings.Join(left, ", "))))
	}
	if len(s.OtherNodes) > 0 {
		notes = append(notes, fmt.Sprintf("the cluster comes back as the node %s alone, without %s and their volumes", s.Node, strings.Join(s.OtherNodes, ", ")))
	}
	if !s.Volumes && s.Claims > 0 {
		notes = append(notes, fmt.Sprintf("the snapshot was saved without --volumes, so its claims (%d) are empty", s.Claims))
	}
	for _, warning := range s.Warnings {
		notes = append(notes, "when the snapshot was saved, "+warning)
	}
	return r, notes, nil
}

// portable returns the settings that act inside the cluster. A snapshot may be
// anyone's, so it must not open this host's files, ports or logins to its pods.
func portable(c config.Config) config.Config {
	return config.Config{
		APIVersion: c.APIVersion, Kind: c.Kind,
		Network: config.Network{
			Ranges: c.Network.Ranges, DualStack: c.Network.DualStack, IPv6: c.Network.IPv6, DenyEgress: c.Network.DenyEgress,
		},
		UserNamespaces: c.UserNamespaces, GVisor: c.GVisor, Sysctls: c.Sysctls, FeatureGates: c.FeatureGates,
		APIServer:         config.APIServer{Names: c.APIServer.Names, Flags: c.APIServer.Flags},
		ControllerManager: c.ControllerManager, Scheduler: c.Scheduler, Kubelet: c.Kubelet, KubeProxy: c.KubeProxy,
	}
}

func checkManifest(home state.Home, m snapshot.Manifest) error {
	if version.Minor(m.Kubernetes) > version.Minor(version.Kubernetes) {
		return fmt.Errorf("its objects are of Kubernetes %s, and this kelp has %s; upgrade kelp", m.Kubernetes, version.Kubernetes)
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

func checkRoom(s *snapshot.Summary, caps host.Capabilities) error {
	// Some network file systems report no size at all.
	if caps.FreeBytes > 0 && uint64(s.Bytes) > caps.FreeBytes {
		return fmt.Errorf("it needs %d MiB, and %s has %d MiB free; make room, or set KELP_HOME to a folder on another disk", s.Bytes>>20, caps.Folder, caps.FreeBytes>>20)
	}
	return nil
}

func tooFewIDs(kind string, need snapshot.Owner, have userns.Map, grants string) error {
	return fmt.Errorf("its file %.200q uses %s %d, and your subordinate IDs reach only %d; ask the admin for %d more in %s",
		need.File, kind, need.ID, have.Size()-1, need.ID-have.Size()+1, grants)
}

// build makes the cluster's folder aside, and renames it into place.
func build(ctx context.Context, c state.Cluster, record *state.Record, content io.Reader, p Progress) error {
	sweep(ctx, c.Home, p)
	stage := filepath.Join(c.Home.Temp(), "restoring-"+c.Name)
	lock, err := lockfile.Try(stage+lockfile.Beside, lockfile.Exclusive)
	if errors.Is(err, lockfile.ErrHeld) {
		return fmt.Errorf("another command is restoring cluster %q", c.Name)
	} else if err != nil {
		return err
	}
	defer removeLocked(context.WithoutCancel(ctx), lock, p)

	staged := state.Cluster{Home: state.Home(stage), Name: c.Name}
	data := staged.Node().Data()
	if err := errors.Join(os.MkdirAll(string(staged.Node()), 0o700), os.Mkdir(data, 0o755)); err != nil {
		return err
	}
	if err := staged.Save(record); err != nil {
		return err
	}
	var stderr bytes.Buffer
	cmd := userns.Command(ExtractEntry, data, strconv.FormatBool(!record.Node.IDs.Single()))
	// With the lock, a child that outlives this process keeps the next restore out.
	cmd.Stdin, cmd.Stderr, cmd.ExtraFiles = content, &stderr, []*os.File{lock}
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
	return os.Rename(staged.Dir(), c.Dir())
}

// Extract is the child's half of a restore, given the arguments after ExtractEntry.
func Extract(content io.Reader, data, keepOwners string) error {
	syscall.Umask(0o022)
	return snapshot.Extract(content, data, keepOwners == strconv.FormatBool(true))
}
