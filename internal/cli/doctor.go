package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"kelp/internal/host/cluster"
	"kelp/internal/host/keeper"
	"kelp/internal/host/probe"
	"kelp/internal/host/state"
)

func (a *app) doctor() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check that this host has what a cluster needs",
		Args:  cobra.NoArgs,
	}
	format := addFormat(cmd)
	cmd.RunE = a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
		capabilities := probe.Probe(ctx, c.Home.Temp())
		capabilities.FinishSurvey(ctx)
		checks, requests := cluster.Checks(c, capabilities), capabilities.Requests()
		// A cluster that cannot be read has no problems to show, and up says why.
		status, _ := cluster.Inspect(ctx, c)
		addBlocksInUse(status, checks)
		if status.State == keeper.Stopped {
			status.Problems = nil
		}
		for _, warning := range status.Warnings {
			checks = append(checks, probe.Check{Name: "cluster", Level: probe.Warning, Detail: warning})
		}
		report := struct {
			OK     bool            `json:"ok"`
			Checks []probe.Check   `json:"checks"`
			Admin  []probe.Request `json:"admin,omitempty"`
			// Problems are the cluster's, where OK is about the host.
			Problems []string `json:"problems,omitempty"`
		}{probe.Refusal(checks) == nil, checks, requests, status.Problems}
		err := format.print(a.Out, report, func(w io.Writer) {
			for _, c := range checks {
				printf(w, "%s\t%s\t%s\n", c.Level, c.Name, c.Detail)
				if c.Remedy != "" {
					printf(w, "\t\tRemedy: %s\n", c.Remedy)
				}
			}
			for _, problem := range report.Problems {
				printf(w, "problem\tcluster\t%s\n", problem)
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
func addBlocksInUse(s cluster.Status, checks []probe.Check) {
	i := slices.IndexFunc(checks, func(c probe.Check) bool { return c.Name == probe.BlocksCheck })
	if i < 0 {
		return
	}
	if s.IDBlocks != nil && s.IDBlocks.Used+s.IDBlocks.Free > 0 {
		checks[i].Detail, checks[i].Remedy = fmt.Sprintf("blocks in cluster %s: %v", s.Name, s.IDBlocks), ""
	}
}

// printRequests prints the admin's list as a script.
func printRequests(w io.Writer, requests []probe.Request) {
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
