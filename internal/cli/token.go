package cli

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"kelp/internal/host/cluster"
	"kelp/internal/host/state"
)

func (a *app) token() *cobra.Command {
	cmd := &cobra.Command{Use: "token", Short: "Let other hosts join a cluster"}
	cmd.AddCommand(a.tokenCreate(), a.tokenList(), a.tokenRevoke())
	return cmd
}

const maxTokenLife = 366 * 24 * time.Hour

func (a *app) tokenCreate() *cobra.Command {
	var life time.Duration
	var controlPlane bool
	cmd := &cobra.Command{
		Use:   "create",
		Short: "Print a new token for kelp join",
		Long: `Print a token with which any number of nodes can join until it expires. Keep it
secret: a worker sees the Secrets of the pods that run on it, and a control-plane
node has all of the cluster's keys.`,
		Example: "  (umask 077; kelp token create > token)",
		Args:    cobra.NoArgs,
	}
	cmd.Flags().DurationVar(&life, "ttl", 0, "how long the token works (default 24h, or 1h with --control-plane)")
	cmd.Flags().BoolVar(&controlPlane, "control-plane", false, "let control-plane nodes join, in place of workers")
	cmd.RunE = a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
		switch given := cmd.Flags().Changed("ttl"); {
		case !given && controlPlane:
			life = time.Hour
		case !given:
			life = 24 * time.Hour
		case life < time.Second || life > maxTokenLife:
			return usagef("--ttl: %s is not from a second to a year", life)
		}
		token, err := cluster.CreateToken(ctx, c, life, controlPlane)
		if err != nil {
			return err
		}
		if _, err := fmt.Fprintln(a.Out, token.Text()); err != nil {
			return err
		}
		where := "On each other host"
		if token.Servers[0].Addr().IsLoopback() {
			where = "The cluster has no advertised address, so only you on this host can join"
		}
		a.progress.say(fmt.Sprintf("Token %s works until %s. %s: kelp join --token-file FILE", token.ID(), localTime(token.Expires), where))
		return nil
	})
	return cmd
}

func localTime(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.Local().Format(time.DateTime)
}

func (a *app) tokenList() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Aliases: []string{"ls"}, Short: "List the valid tokens", Args: cobra.NoArgs}
	format := addFormat(cmd)
	cmd.RunE = a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
		tokens, err := cluster.Tokens(ctx, c)
		if err != nil {
			return err
		}
		return format.print(a.Out, tokens, func(w io.Writer) {
			printf(w, "ID\tROLE\tCREATED\tEXPIRES\n")
			for _, t := range tokens {
				printf(w, "%s\t%s\t%s\t%s\n", t.ID, t.Role, localTime(t.Created), localTime(t.Expires))
			}
		})
	})
	return cmd
}

func (a *app) tokenRevoke() *cobra.Command {
	return &cobra.Command{
		Use:   "revoke ID",
		Short: "Revoke a token before it expires",
		Long:  "Revoke a token before it expires. The nodes that joined with it stay; kubectl delete node removes one.",
		Args:  cobra.ExactArgs(1),
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, args []string) error {
			err := cluster.RevokeToken(ctx, c, args[0])
			if err == nil {
				a.progress.say(fmt.Sprintf("Token %s is revoked.", args[0]))
			}
			return err
		}),
	}
}
