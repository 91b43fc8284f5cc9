package cli

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"kelp/internal/contract/snapshot"
	"kelp/internal/host/cluster"
	"kelp/internal/host/state"
)

func (a *app) snapshot() *cobra.Command {
	cmd := &cobra.Command{Use: "snapshot", Short: "Save a cluster to a file, or restore one"}
	cmd.AddCommand(a.snapshotSave(), a.snapshotRestore())
	return cmd
}

// oneFile accepts a file's name, and nothing that looks like a stream.
func oneFile(cmd *cobra.Command, args []string) error {
	if len(args) != 1 || args[0] == "" || args[0] == "-" {
		return fmt.Errorf("%s needs the name of one file", cmd.CommandPath())
	}
	return nil
}

func (a *app) snapshotSave() *cobra.Command {
	var request snapshot.Request
	cmd := &cobra.Command{
		Use:   "save FILE",
		Short: "Save a running cluster's objects, keys, volumes and loaded images",
		Long: `Save a running cluster's objects, keys, volumes and loaded images, replacing FILE
once the new snapshot is whole. Whoever can read it can read every Secret and act
as the cluster's administrator. The host's folders (--mount) are not saved.

Containers that can write to a volume are paused while the volumes are read, so
that each node's files show one moment. All nodes are saved, one after the other.
If one does not answer, the save fails and names it.

To save snapshots on a schedule, set snapshots.schedule in the config.`,
		Example: "  kelp snapshot save backup.kelp\n  kelp snapshot save --volumes=false --images=false objects.kelp",
		Args:    oneFile,
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, args []string) error {
			// For root's file, root has made this check.
			if err := cluster.CheckDestination(c.Home, args[0]); err != nil && a.forRoot == nil {
				return err
			}
			file := args[0]
			if a.forRoot != nil && !filepath.IsAbs(file) {
				file = filepath.Join(a.forRoot.Dir, file)
			}
			if err := cluster.SaveSnapshot(ctx, c, file, a.store(args[0]), request, a.progress); err != nil {
				return err
			}
			a.progress.say(fmt.Sprintf("Cluster %q is saved in %s, which holds its keys: keep it private.", c.Name, args[0]))
			return nil
		}),
	}
	cmd.Flags().BoolVar(&request.Volumes, "volumes", true, "save the files of claims and hostPath volumes")
	cmd.Flags().BoolVar(&request.Images, "images", true, "save the images that were loaded, and those in the registry")
	cmd.Flags().BoolVar(&request.AllNodes, "other-nodes", true, "save the volumes and images of the other nodes too")
	cmd.Flags().StringSliceVar(&request.Skip, "skip-node", nil, "save without the node with this `name`; may be repeated")
	cmd.Flags().BoolVar(&request.Partial, "partial", false, "save without the nodes that do not answer, and do not fail")
	return cmd
}

func (a *app) snapshotRestore() *cobra.Command {
	var f upFlags
	cmd := &cobra.Command{
		Use:   "restore FILE",
		Short: "Make a cluster from a snapshot, and start it",
		Long: `Make a cluster from a snapshot, and start it as kelp up does. No cluster of that
name may exist. A damaged file is refused before anything changes.

The snapshot's other nodes come back as workers on this host, each with its name and
its volumes. Leave out a node that is to join from another host with --skip-node.

--config and the other flags override the snapshot's settings. Settings that
concern the host, such as mounts, registries and the publish address, are never
taken from the snapshot, so give your own.`,
		Example: "  kelp snapshot restore backup.kelp\n  kelp snapshot restore --name copy --config kelp.yaml backup.kelp",
		Args:    oneFile,
	}
	otherNodes := cmd.Flags().Bool("other-nodes", true, "restore the other nodes too; with =false, they and their volumes are dropped")
	cmd.Flags().StringSliceVar(&f.restore.Elsewhere, "skip-node", nil, "leave the node with this `name` to join from another host; may be repeated")
	a.starts(cmd, &f, func(args []string) { f.snapshot, f.restore.Alone = args[0], !*otherNodes })
	return cmd
}

// printSnapshots gives the lines of kelp status.
func printSnapshots(field func(name, value string), s cluster.SnapshotStatus) {
	at := func(t time.Time) string { return t.Local().Format(time.DateTime) }
	if last := s.Last; last != nil && len(last.Lacks) > 0 {
		field("Last snapshot", fmt.Sprintf("%s, %s, without %s", at(last.Time), last.File, strings.Join(last.Lacks, ", ")))
	} else if last != nil {
		field("Last snapshot", at(last.Time)+", "+last.File)
	}
	if f := s.Failed; f != nil {
		field("Failed snapshot", at(f.Time)+"; see the note below")
	}
	if s.Schedule != "" && s.Next.Before(time.Now()) {
		field("Next snapshot", fmt.Sprintf("due since %s, on the schedule %s", at(s.Next), s.Schedule))
	} else if s.Schedule != "" {
		field("Next snapshot", fmt.Sprintf("%s, on the schedule %s", at(s.Next), s.Schedule))
	}
}
