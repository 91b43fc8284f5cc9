package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"kelp/internal/cluster"
	"kelp/internal/state"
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
	var volumes bool
	cmd := &cobra.Command{
		Use:   "save FILE",
		Short: "Save a running cluster's objects and keys",
		Long: `Save a running cluster's objects and keys, replacing FILE once the new snapshot
is whole. Whoever can read it can read every Secret and act as the cluster's
administrator. Images and the host's folders are not saved.

With --volumes, containers that can write to a volume are paused while the
volumes are read, so that the copy is of one moment.`,
		Example: "  kelp snapshot save --volumes backup.kelp",
		Args:    oneFile,
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, args []string) error {
			if err := cluster.SaveSnapshot(ctx, c, args[0], volumes, a.progress); err != nil {
				return err
			}
			a.progress.say(fmt.Sprintf("Cluster %q is saved in %s, which holds its keys: keep it private.", c.Name, args[0]))
			return nil
		}),
	}
	cmd.Flags().BoolVar(&volumes, "volumes", false, "also save the files of claims and hostPath volumes")
	return cmd
}

func (a *app) snapshotRestore() *cobra.Command {
	var f upFlags
	cmd := &cobra.Command{
		Use:   "restore FILE",
		Short: "Make a cluster from a snapshot, and start it",
		Long: `Make a cluster from a snapshot, and start it as kelp up does. No cluster of that
name may exist. A damaged file is refused before anything changes.

Settings that concern the host, such as mounts, registries and published
addresses, are not taken from the snapshot; give them with the flags.`,
		Example: "  kelp snapshot restore backup.kelp\n  kelp snapshot restore --name copy --config kelp.yaml backup.kelp",
		Args:    oneFile,
	}
	a.starts(cmd, &f, func(args []string) { f.snapshot = args[0] })
	return cmd
}
