package cluster

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"

	"kelp/internal/contract/member"
	"kelp/internal/contract/snapshot"
	"kelp/internal/host/sandbox/userns"
	"kelp/internal/host/scratch"
	"kelp/internal/host/state"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/lockfile"
	"kelp/internal/sys/untrusted"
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

// Close closes the snapshot's file.
func (r *Restored) Close() { r.file.Close() }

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
