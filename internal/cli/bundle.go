package cli

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"kelp/internal/host/bugreport"
	"kelp/internal/host/cluster"
	"kelp/internal/host/state"
)

func bundleName(c state.Cluster, now time.Time) string {
	return c.Context() + now.UTC().Format("-20060102-150405") + ".tar.gz"
}

// writeBundle writes an archive for a bug report here, and prints its name.
func (a *app) writeBundle(ctx context.Context, c state.Cluster) error {
	done := a.progress.Step("Gathering the report")
	var b bugreport.Bundle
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
	name := bundleName(c, now)
	if a.forRoot != nil {
		name = a.forRoot.Output
	}
	if err := a.store(name)(func(w io.Writer) error { return b.Pack(w, strings.TrimSuffix(name, ".tar.gz"), now) }); err != nil {
		return fmt.Errorf("write %s in the current folder: %w", name, err)
	}
	done()
	a.progress.Note("secrets are taken out, but not the names of hosts, users, paths and objects; read it before you share it")
	printf(a.Out, "%s\n", name)
	return nil
}
