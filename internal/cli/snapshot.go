package cli

import (
	"context"
	"fmt"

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
	var parts snapshot.Parts
	cmd := &cobra.Command{
		Use:   "save FILE",
		Short: "Save a running cluster's objects, keys, volumes and loaded images",
		Long: `Save a running cluster's objects, keys, volumes and loaded images, replacing FILE
once the new snapshot is whole. Whoever can read it can read every Secret and act
as the cluster's administrator. The host's folders (--mount) are not saved.

Containers that can write to a volume are paused while the volumes are read, so
that the copy shows one moment. Only this host's node's files are saved. If another
node has volumes or images of its own, the save fails and names that node.`,
		Example: "  kelp snapshot save backup.kelp\n  kelp snapshot save --volumes=false --images=false objects.kelp",
		Args:    oneFile,
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, args []string) error {
			// For root's file, root has made this check.
			if err := cluster.CheckDestination(c.Home, args[0]); err != nil && a.forRoot == nil {
				return err
			}
			if err := cluster.SaveSnapshot(ctx, c, args[0], a.store(args[0]), parts, a.progress); err != nil {
				return err
			}
			a.progress.say(fmt.Sprintf("Cluster %q is saved in %s, which holds its keys: keep it private.", c.Name, args[0]))
			return nil
		}),
	}
	cmd.Flags().BoolVar(&parts.Volumes, "volumes", true, "save the files of claims and hostPath volumes")
	cmd.Flags().BoolVar(&parts.Images, "images", true, "save the images that were loaded")
	cmd.Flags().BoolVar(&parts.AllNodes, "other-nodes", true, "fail if other nodes hold data; with =false, save without it")
	return cmd
}

func (a *app) snapshotRestore() *cobra.Command {
	var f upFlags
	cmd := &cobra.Command{
		Use:   "restore FILE",
		Short: "Make a cluster from a snapshot, and start it",
		Long: `Make a cluster from a snapshot, and start it as kelp up does. No cluster of that
name may exist. A damaged file is refused before anything changes.

--config and the other flags override the snapshot's settings. Settings that
concern the host, such as mounts, registries and the publish address, are never
taken from the snapshot, so give your own.`,
		Example: "  kelp snapshot restore backup.kelp\n  kelp snapshot restore --name copy --config kelp.yaml backup.kelp",
		Args:    oneFile,
	}
	a.starts(cmd, &f, func(args []string) { f.snapshot = args[0] })
	return cmd
}
