package cli

import (
	"context"
	"errors"
	"io"
	"os"

	"github.com/spf13/cobra"

	"kelp/internal/host/cluster"
	"kelp/internal/host/join"
	"kelp/internal/host/state"
)

func (a *app) join() *cobra.Command {
	var f upFlags
	var tokenFile, kubeconfig, ownCluster string
	cmd := &cobra.Command{
		Use:   "join [--token-file FILE | --bootstrap-kubeconfig FILE | --cluster NAME]",
		Short: "Add this host to a cluster as a node",
		Long: `Start a node on this host, join it to the cluster that made the token, and return
once a pod can run on it. The token decides whether the node is a worker or a
control-plane node. With --bootstrap-kubeconfig, the node joins an ordinary cluster
as a worker; that cluster's network must be Flannel with VXLAN.

If this host shares its state folder with the cluster's, it needs no token to join
as a worker.

The node is named after this host, unless you give --name. Afterwards, the commands
up, down, delete, status, logs, shell and service act on the node.`,
		Example: `  kelp join --token-file token
  ssh first-host kelp token create | kelp join --token-file -
  kelp join --bootstrap-kubeconfig bootstrap.kubeconfig`,
		Args: cobra.NoArgs,
	}
	a.register(cmd, &f)
	cmd.Flags().StringVar(&tokenFile, "token-file", "", "read the output of kelp token create from this `file`; - is standard input")
	cmd.Flags().StringVar(&kubeconfig, "bootstrap-kubeconfig", "", "join a cluster that is not kelp's, with the token or certificate in this `file`; - is standard input")
	cmd.Flags().StringVar(&ownCluster, "cluster", cluster.DefaultName, "with no token, join the running cluster with this `name` in the state folder")
	cmd.Flags().StringVar(&f.snapshot, "snapshot", "", "first restore this node's volumes and images from this `file`")
	registryFlag(cmd, &f)
	run := a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) (err error) {
		own, err := c.Home.Cluster(ownCluster)
		switch hasToken, named := tokenFile != "" || kubeconfig != "", cmd.Flags().Changed("cluster"); {
		case err != nil:
			return usagef("--cluster: %w", err)
		case hasToken && named:
			return usagef("--cluster is for a join with no token; a token names its cluster")
		case !hasToken && !named && !own.Exists():
			return usagef("--token-file is needed; kelp token create, on the cluster's host, makes its content. For a cluster that is not kelp's, give --bootstrap-kubeconfig")
		case tokenFile != "" && kubeconfig != "":
			return usagef("give --token-file for a cluster of kelp's or --bootstrap-kubeconfig for another, and not both")
		case tokenFile == "-" && f.config == "-":
			return usagef("--token-file and --config cannot both be standard input")
		case kubeconfig == "-" && f.config == "-":
			return usagef("--bootstrap-kubeconfig and --config cannot both be standard input")
		case kubeconfig != "" && f.snapshot != "":
			return usagef("--snapshot is for a cluster of kelp's, and --bootstrap-kubeconfig for another")
		case kubeconfig != "":
			if f.bootstrap, err = a.readBootstrap(ctx, kubeconfig); err != nil {
				return err
			}
			return a.runUp(ctx, c, f)
		}
		if f.joining = new(cluster.Joining); tokenFile != "" {
			f.joining.Token, err = a.readToken(ctx, tokenFile)
		} else {
			f.joining, err = cluster.InviteSelf(ctx, own)
		}
		if err != nil {
			return err
		}
		if f.snapshot != "" {
			return a.runUp(ctx, c, f) // It refuses a node that exists.
		}
		if err := f.joining.StopIfCutOff(ctx, c, a.progress); err != nil {
			return err
		}
		return a.runUp(ctx, c, f)
	})
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if !a.named {
			a.name, a.named = cluster.HostNodeName(), true
		}
		return run(cmd, args)
	}
	return cmd
}

// maxFileName tells a token from the name of a missing file.
const maxFileName = 200

func (a *app) readToken(ctx context.Context, path string) (join.Token, error) {
	if _, err := os.Stat(path); err != nil && len(path) > maxFileName && (a.forRoot == nil || a.forRoot.Files[path] == 0) {
		// It must not be shown, nor be in the list of processes again.
		return join.Token{}, usagef("--token-file takes the name of a file, and not the token; other users could see that one, so revoke it")
	}
	return readFlag(ctx, a, "--token-file", path, join.ReadToken)
}

const maxKubeconfigSize = 1 << 20

func (a *app) readBootstrap(ctx context.Context, path string) (*cluster.Bootstrap, error) {
	name := path
	if path == "-" {
		name = "standard input"
	}
	return readFlag(ctx, a, "--bootstrap-kubeconfig", path, func(r io.Reader) (*cluster.Bootstrap, error) {
		data, err := io.ReadAll(io.LimitReader(r, maxKubeconfigSize+1))
		if len(data) > maxKubeconfigSize {
			err = errors.New("it is larger than 1 MiB, the limit for a kubeconfig")
		}
		return &cluster.Bootstrap{Kubeconfig: data, Path: name}, err
	})
}
