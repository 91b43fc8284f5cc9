package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"kelp/internal/cluster"
	"kelp/internal/host"
	"kelp/internal/state"
)

func (a *app) doctor() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Try what a cluster needs of this host, and name the remedies",
		Args:  cobra.NoArgs,
	}
	format := addFormat(cmd)
	cmd.RunE = a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
		capabilities := host.Probe(ctx, c.Home.Temp())
		checks, requests := cluster.Checks(c, capabilities), capabilities.Requests()
		addBlocksInUse(ctx, c, checks)
		report := struct {
			OK     bool           `json:"ok"`
			Checks []host.Check   `json:"checks"`
			Admin  []host.Request `json:"admin,omitempty"`
		}{host.Refusal(checks) == nil, checks, requests}
		err := format.print(a.Out, report, func(w io.Writer) {
			for _, c := range checks {
				printf(w, "%s\t%s\t%s\n", c.Level, c.Name, c.Detail)
				if c.Remedy != "" {
					printf(w, "\t\tRemedy: %s\n", c.Remedy)
				}
			}
			printRequests(w, requests)
		})
		if err == nil && !report.OK {
			err = errors.New("a cluster cannot run on this host as it is")
		}
		return err
	})
	return cmd
}

// addBlocksInUse says how the cluster, if there is one, uses its blocks of IDs.
func addBlocksInUse(ctx context.Context, c state.Cluster, checks []host.Check) {
	i := slices.IndexFunc(checks, func(c host.Check) bool { return c.Name == host.BlocksCheck })
	if i < 0 {
		return
	}
	if s, err := cluster.Inspect(ctx, c); err == nil && s.IDBlocks != nil && s.IDBlocks.Used+s.IDBlocks.Free > 0 {
		checks[i].Detail, checks[i].Remedy = fmt.Sprintf("blocks in cluster %s: %v", c.Name, s.IDBlocks), ""
	}
}

// printRequests prints the admin's list as a script.
func printRequests(w io.Writer, requests []host.Request) {
	if len(requests) > 0 {
		printf(w, "\nSend this to the admin, to run as root:\n")
	}
	for _, r := range requests {
		need := "Optional"
		if r.Required {
			need = "Required"
		}
		printf(w, "\n# %s: %s.\n%s\n", need, r.Why, r.Commands)
	}
}
