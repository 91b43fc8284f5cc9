package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"

	"github.com/spf13/cobra"

	"kelp/internal/cluster"
	"kelp/internal/host"
	"kelp/internal/state"
	"kelp/internal/version"
)

func (a *app) doctor() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Try what a cluster needs of this host, and name the remedies",
		Args:  cobra.NoArgs,
	}
	format := addFormat(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		home, err := state.FindHome(os.Getenv)
		if err != nil {
			return err
		}
		c, err := a.cluster()
		if err != nil {
			return err
		}
		capabilities := host.Probe(cmd.Context(), home.Temp())
		checks, requests := cluster.Checks(c, capabilities), capabilities.Requests()
		a.addBlocksInUse(cmd.Context(), checks)
		report := struct {
			OK     bool           `json:"ok"`
			Checks []host.Check   `json:"checks"`
			Admin  []host.Request `json:"admin,omitempty"`
		}{host.Refusal(checks) == nil, checks, requests}
		err = format.print(a.Out, report, func(w io.Writer) {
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
	}
	return cmd
}

// addBlocksInUse says how the cluster, if there is one, uses its blocks of IDs.
func (a *app) addBlocksInUse(ctx context.Context, checks []host.Check) {
	c, err := a.cluster()
	i := slices.IndexFunc(checks, func(c host.Check) bool { return c.Name == host.BlocksCheck })
	if err != nil || i < 0 {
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

func (a *app) version() *cobra.Command {
	cmd := &cobra.Command{Use: "version", Short: "Print the versions of kelp and of what it carries", Args: cobra.NoArgs}
	format := addFormat(cmd)
	cmd.RunE = func(*cobra.Command, []string) error {
		parts := [][2]string{
			{"kelp", version.Kelp}, {"kubernetes", version.Kubernetes}, {"etcd", version.Etcd},
			{"containerd", version.Containerd}, {"runc", version.Runc}, {"gvisor", version.GVisor},
			{"go", runtime.Version()}, {"platform", runtime.GOOS + "/" + runtime.GOARCH},
		}
		byName := map[string]string{}
		for _, part := range parts {
			byName[part[0]] = part[1]
		}
		return format.print(a.Out, byName, func(w io.Writer) {
			for _, part := range parts {
				printf(w, "%s\t%s\n", part[0], part[1])
			}
		})
	}
	return cmd
}
