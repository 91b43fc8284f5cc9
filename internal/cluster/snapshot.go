package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"kelp/internal/atomicfile"
	"kelp/internal/snapshot"
	"kelp/internal/state"
	"kelp/internal/subpath"
	"kelp/internal/version"
)

// SaveSnapshot replaces file with a snapshot of the running cluster, or leaves
// it as it is.
func SaveSnapshot(ctx context.Context, c state.Cluster, file string, volumes bool, p Progress) error {
	record, err := load(c)
	if err != nil {
		return err
	}
	if record.Joined != nil {
		return fmt.Errorf("%q is a node that joined a cluster; a snapshot is saved on that cluster's first node", c.Name)
	}
	status, err := liveStatus(ctx, c)
	if err != nil {
		return err
	}
	if err := checkDestination(c.Home, file); err != nil {
		return err
	}
	// The manifest must name the Kubernetes that wrote the objects.
	if status.Version != version.Kelp {
		return fmt.Errorf("the cluster runs kelp %s, and this is %s; save it with that one, or run %s and %s first", status.Version, version.Kelp, Command(c, "down"), Command(c, "up"))
	}
	manifest := snapshot.Manifest{
		Created: time.Now().UTC().Truncate(time.Second), Kelp: version.Kelp, Kubernetes: version.Kubernetes,
		Node: c.NodeName(record), MachineID: record.Node.MachineID, Addresses: record.Addresses, Config: status.Config,
		Volumes: volumes, SingleID: record.Node.IDs.Single(),
	}
	done := p.Step("Saving " + file)
	var s *snapshot.Summary
	if err := atomicfile.Stream(file, 0o600, func(w io.Writer) (err error) {
		s, err = capture(ctx, c, manifest, w)
		return err
	}); err != nil {
		return fmt.Errorf("save %s: %w", file, err)
	}
	done()
	if len(s.OtherNodes) > 0 {
		p.Note(fmt.Sprintf("the snapshot restores as the node %s alone, and has no volumes of %s", s.Node, strings.Join(s.OtherNodes, ", ")))
	}
	if !volumes && s.Claims > 0 {
		p.Note(fmt.Sprintf("the files of the claims (%d) are not in the snapshot; --volumes adds them", s.Claims))
	}
	for _, warning := range s.Warnings {
		p.Note(warning)
	}
	return nil
}

func checkDestination(home state.Home, file string) error {
	if info, err := os.Lstat(file); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s exists and is not a regular file; name the file to write", file)
	}
	real := func(path string) string {
		path, _ = filepath.Abs(path)
		path, _ = filepath.EvalSymlinks(path) // A missing folder is reported when it is written to.
		return path
	}
	if subpath.Within(real(filepath.Dir(file)), real(string(home))) {
		return fmt.Errorf("%s is in kelp's state folder, and could go with the cluster; save it elsewhere", file)
	}
	return nil
}

// capture writes a snapshot of what the node sends.
func capture(ctx context.Context, c state.Cluster, m snapshot.Manifest, w io.Writer) (*snapshot.Summary, error) {
	var args []string
	if m.Volumes {
		args = append(args, "--volumes")
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	fromNode, toHost := io.Pipe()
	defer fromNode.Close()
	go func() { toHost.CloseWithError(runKube(ctx, c, "snapshot", nil, toHost, args...)) }()
	s, err := snapshot.Write(w, m, fromNode)
	if err != nil {
		return nil, err
	}
	// The command's own verdict comes after its output.
	if n, err := io.CopyN(io.Discard, fromNode, 1); n > 0 {
		return nil, errors.New("the node went on after the snapshot's end")
	} else if !errors.Is(err, io.EOF) {
		return nil, err
	}
	return s, nil
}
