package cli

import (
	"bytes"
	"context"
	"fmt"
	"time"

	"kelp/internal/atomicfile"
	"kelp/internal/bundle"
	"kelp/internal/cluster"
	"kelp/internal/state"
)

// writeBundle writes an archive for a bug report here, and prints its name.
func (a *app) writeBundle(ctx context.Context, c state.Cluster) error {
	done := a.progress.Step("Gathering the report")
	var b bundle.Bundle
	for _, name := range []string{"version", "doctor"} {
		file := b.Create(name + ".txt")
		root := (&app{Streams: Streams{Out: file, Err: file}, progress: newProgress(file)}).command()
		root.SetArgs([]string{name, "--name", c.Name})
		if err := root.ExecuteContext(ctx); err != nil {
			printf(file, "kelp: %v\n", err)
		}
	}
	if err := cluster.Report(ctx, c, &b, a.progress); err != nil {
		return err
	}
	now := time.Now().UTC()
	folder := c.Context() + now.Format("-20060102-150405")
	name := folder + ".tar.gz"
	var archive bytes.Buffer
	if err := b.Pack(&archive, folder, now); err != nil {
		return err
	}
	if err := atomicfile.Write(name, archive.Bytes(), 0o600); err != nil {
		return fmt.Errorf("write %s in the current folder: %w", name, err)
	}
	done()
	a.progress.Note("secrets are taken out, but not the names of hosts, users, paths and objects; read it before you share it")
	printf(a.Out, "%s\n", name)
	return nil
}
