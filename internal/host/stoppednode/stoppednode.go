// Package stoppednode reads a snapshot from the folders of nodes that do not run, and
// changes nothing in them. It trusts none of their files.
package stoppednode

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"runtime"
	"strings"
	"time"

	"kelp/internal/contract/idblock"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/snapshot"
	"kelp/internal/contract/snapshotpack"
	"kelp/internal/host/sandbox/userns"
	"kelp/internal/host/state"
	"kelp/internal/sys/sparefile"
	"kelp/internal/sys/untrusted"
	"kelp/internal/sys/wire"
)

// Entry is the first argument of a process that must call Main.
const Entry = "internal-pack"

// Node is a stopped node.
type Node struct {
	Folder state.Cluster `json:"folder"`
	Record state.Record  `json:"record"`
}

type request struct {
	Node
	// Saved is as in snapshot.Request.
	Saved map[string]string `json:"saved"`
}

var requestFormat = wire.Format[request]{MaxBytes: 64 << 20}

// etcdDatabase has every write but those of the last moment before a crash.
const etcdDatabase = nodefs.Etcd + "/member/snap/db"

// Objects opens the database with a control-plane node's objects. It is nil if the
// node has none yet, or has only those of the snapshot that it was just restored from.
func Objects(c state.Cluster) (*os.File, error) {
	data, err := os.OpenRoot(c.Node().Data())
	if err != nil {
		return nil, err
	}
	defer data.Close()
	db, err := untrusted.Open(data, snapshot.InData(etcdDatabase))
	if !errors.Is(err, fs.ErrNotExist) {
		return db, err
	}
	// A database that the user has salvaged has no hash after its pages.
	if info, err := data.Stat(snapshot.InData(snapshot.Pending)); err == nil && info.Size()%512 == 0 {
		return untrusted.Open(data, snapshot.InData(snapshot.Pending))
	}
	return nil, nil
}

// Pack writes what snapshot.Write takes, of a control-plane node, its objects and the
// workers on its host. elsewhere names the cluster's remaining nodes.
func Pack(ctx context.Context, w io.Writer, own Node, objects *os.File, workers []Node, elsewhere []string) error {
	p := snapshotpack.NewPacker(w, own.Folder.Node().Data())
	p.Report.OtherNodes = elsewhere
	if err := p.Keys(); err != nil {
		return err
	}
	if err := packObjects(p, objects); err != nil {
		return fmt.Errorf("read %s: %w", objects.Name(), err)
	}
	if err := packPart(ctx, p, "", request{Node: own}); err != nil {
		return err
	}
	saved, err := digests(own.Folder)
	if err != nil {
		return err
	}
	for _, worker := range workers {
		name := worker.Folder.NodeName(&worker.Record)
		p.Report.OtherNodes = append(p.Report.OtherNodes, name)
		if err := packPart(ctx, p, name, request{worker, saved}); err != nil {
			return fmt.Errorf("node %s: %w", name, err)
		}
	}
	return p.Close()
}

// packObjects adds the hash with which etcd ends a snapshot.
func packObjects(p *snapshotpack.Packer, db *os.File) error {
	info, err := db.Stat()
	if err != nil {
		return err
	} else if info.Size() == 0 || info.Size()%512 != 0 {
		return errors.New("it is empty or cut short")
	}
	w, err := p.Objects(info.Size() + sha256.Size)
	if err != nil {
		return err
	}
	sum := sha256.New()
	if _, err = io.CopyN(io.MultiWriter(w, sum), db, info.Size()); err == nil {
		_, err = w.Write(sum.Sum(nil))
	}
	return err
}

// packPart reads a node's files from a namespace that has its IDs.
func packPart(ctx context.Context, p *snapshotpack.Packer, name string, r request) error {
	var stderr bytes.Buffer
	cmd := userns.Command(Entry)
	cmd.Stdin, cmd.Stderr = requestFormat.Input(r), &stderr
	part, err := cmd.StdoutPipe()
	if err == nil {
		err = userns.Start(cmd, r.Record.Node.IDs)
	}
	if err != nil {
		return fmt.Errorf("create a user namespace: %w", err)
	}
	defer context.AfterFunc(ctx, func() { _ = cmd.Process.Kill() })()
	if err = p.Part(name, part); err != nil {
		_ = cmd.Process.Kill()
	}
	if err = errors.Join(err, cmd.Wait()); err != nil && stderr.Len() > 0 {
		return errors.New(untrusted.Text(strings.TrimSpace(stderr.String())))
	}
	return err
}

// Main is the child's half of Pack. It writes one node's images and volumes.
func Main(ctx context.Context, input io.Reader, w io.Writer) error {
	r, err := requestFormat.Read(input)
	if err != nil {
		return err
	}
	data, err := os.OpenRoot(r.Folder.Node().Data())
	if err != nil {
		return err
	}
	defer data.Close()
	out := bufio.NewWriterSize(w, 64<<10)
	p := snapshotpack.NewPacker(out, data.Name())
	p.Report.Machine = snapshot.Machine{Architecture: runtime.GOARCH, SingleID: r.Record.Node.IDs.Single()}
	if err := packImages(ctx, p, data, r); err != nil {
		return fmt.Errorf("read the loaded images: %w", err)
	}
	shifted := map[string]idblock.Block{}
	// A record's spare copy says the same, and is all that is left if the record is damaged.
	if err := eachRecord(data, nodefs.ShiftedVolumes, func(record struct {
		Path  string
		Block idblock.Block
	}) {
		shifted[record.Path] = record.Block
	}); err != nil {
		return err
	}
	if err := p.Volumes(shifted, time.Now()); err != nil {
		return fmt.Errorf("read the volumes: %w", err)
	}
	return errors.Join(p.Close(), out.Flush())
}

const maxRecord = 1 << 20

// eachRecord decodes the JSON files in a folder of the node, in the order of their names.
// It passes over damaged ones, as the node does.
func eachRecord[T any](data *os.Root, folder string, visit func(T)) error {
	dir := snapshot.InData(folder)
	if info, err := data.Lstat(dir); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err == nil && !info.IsDir() {
		return fmt.Errorf("%s is not a folder", path.Join(data.Name(), dir))
	}
	entries, err := fs.ReadDir(data.FS(), dir)
	for _, entry := range entries {
		// Any other hidden file is a write that was cut short.
		if strings.HasPrefix(entry.Name(), ".") && !strings.HasPrefix(entry.Name(), sparefile.Prefix) {
			continue
		}
		text, err := untrusted.ReadFile(data, path.Join(dir, entry.Name()), maxRecord)
		if err != nil {
			return err
		}
		var record T
		if json.Unmarshal(text, &record) == nil {
			visit(record)
		}
	}
	return err
}
