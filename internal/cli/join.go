package cli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/spf13/cobra"

	"kelp/internal/cluster"
	"kelp/internal/join"
	"kelp/internal/state"
)

func (a *app) join() *cobra.Command {
	var f upFlags
	var tokenFile string
	cmd := &cobra.Command{
		Use:   "join --token-file FILE",
		Short: "Add this host to a cluster as a node",
		Long: `Start a node here, as part of the cluster that made the token, and return once a
pod can run on it. The token decides whether it is a worker or a control-plane node.

The node is named after this host, or by --name. From then on up, down, delete,
status, logs, shell and service act on it as on a cluster of that name.`,
		Example: `  kelp join --token-file token
  ssh first-host kelp token create | kelp join --token-file -`,
		Args: cobra.NoArgs,
	}
	f.register(cmd)
	cmd.Flags().StringVar(&tokenFile, "token-file", "", "read the output of kelp token create from this `file`; - is standard input")
	run := a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
		if tokenFile == "" {
			return usagef("--token-file is needed; kelp token create, on the cluster's host, makes its content")
		} else if tokenFile == "-" && f.config == "-" {
			return usagef("--token-file and --config cannot both be standard input")
		}
		token, err := a.readToken(tokenFile)
		if err != nil {
			return err
		}
		f.joining = &cluster.Joining{Token: token}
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

func (a *app) readToken(path string) (token join.Token, err error) {
	if path == "-" {
		token, err = join.ReadToken(a.In)
	} else if f, openErr := os.Open(path); openErr == nil {
		defer f.Close()
		token, err = join.ReadToken(f)
	} else if len(path) > 200 {
		// It must not be shown, nor be in the list of processes again.
		return token, usagef("--token-file takes the name of a file, and not the token; other users could see that one, so revoke it")
	} else {
		err = openErr
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	if err != nil {
		err = fmt.Errorf("--token-file %s: %w", path, err)
	}
	return token, err
}
