package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"kelp/internal/host/cluster"
	"kelp/internal/host/keeper"
	"kelp/internal/host/probe"
	"kelp/internal/host/state"
	"kelp/internal/sys/untrusted"
)

func (a *app) status() *cobra.Command {
	cmd := &cobra.Command{Use: "status", Short: "Show a cluster's state, problems, components and published ports", Args: cobra.NoArgs}
	format := addFormat(cmd)
	cmd.RunE = a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
		s, err := cluster.Inspect(ctx, c)
		if err != nil {
			return err
		}
		return format.print(a.Out, s, func(w io.Writer) { printStatus(w, s) })
	})
	return cmd
}

func printStatus(w io.Writer, s cluster.Status) {
	field := func(name, value string) {
		if value != "" {
			printf(w, "%s:\t%s\n", name, value)
		}
	}
	switch {
	case s.Joined == nil:
		field("Cluster", s.Name)
	case s.Joined.Worker:
		field("Node", fmt.Sprintf("%s, a worker of the cluster %s", s.Name, untrusted.Text(s.Joined.Cluster)))
	default:
		field("Node", fmt.Sprintf("%s, a control-plane node of the cluster %s", s.Name, untrusted.Text(s.Joined.Cluster)))
	}
	field("State", string(s.State))
	for _, problem := range s.Problems {
		field("Problem", problem)
	}
	field("Kubernetes", s.Kubernetes)
	field("API", s.APIServer)
	if m := s.Member; m != nil && m.ControlPlane() {
		field("Open ports", fmt.Sprintf("%s/TCP for joining, %d/UDP for the other nodes", m.API, m.Endpoint.Port()))
	} else if m != nil {
		field("Open ports", fmt.Sprintf("%d/UDP for the other nodes", m.Endpoint.Port()))
	}
	for _, name := range slices.Sorted(maps.Keys(s.Siblings)) {
		field("Also here", fmt.Sprintf("node %s, %s", name, s.Siblings[name]))
	}
	field("Context", s.Context)
	field("Registry", s.Registry)
	printSnapshots(field, s.Snapshots)
	field("Folder", s.Folder)
	field("Pods", strings.Join(s.PodCIDRs, ", "))
	field("Services", strings.Join(s.ServiceCIDRs, ", "))
	field("Network", s.NetworkDriver)
	field("Images", s.Snapshotter)
	if s.SubordinateIDs == 0 {
		field("IDs", "single")
	} else {
		field("IDs", fmt.Sprintf("%d subordinate", s.SubordinateIDs))
	}
	if s.IDBlocks != nil && s.SubordinateIDs > 0 {
		field("ID blocks", s.IDBlocks.String())
	}
	if s.Cgroups != nil {
		limits, _ := probe.DescribeLimits(s.Cgroups.Controllers)
		field("Cgroups", cmp.Or(strings.Join(s.Cgroups.Controllers, ", "), "none"))
		field("Limits", limits)
		field("Processes", probe.DescribeProcesses(s.Cgroups.Controllers, s.Kernel))
		field("Priority", probe.DescribePriority(s.Cgroups.Controllers, s.Kernel))
	}
	field("Service", s.Service)
	for _, m := range s.Mounts {
		field("Mount", m.String())
	}
	if len(s.Components) > 0 {
		printf(w, "\nCOMPONENT\tSTATE\tPID\tRESTARTS\tLAST EXIT\n")
	}
	for _, c := range s.Components {
		pid := "-"
		if c.PID != 0 {
			pid = strconv.Itoa(c.PID)
		}
		printf(w, "%s\t%s\t%s\t%d\t%s\n", c.Name, c.State, pid, c.Restarts, cmp.Or(strings.ReplaceAll(c.LastExit, "\t", " "), "-"))
	}
	if len(s.Peers) > 0 {
		printf(w, "\nPEER\tENDPOINT\tLAST HANDSHAKE\tMTU\n")
	}
	for _, p := range s.Peers {
		endpoint, handshake, mtu := "-", "never", "-"
		if p.Endpoint.IsValid() {
			endpoint = p.Endpoint.String()
		}
		if !p.LastHandshake.IsZero() {
			handshake = time.Since(p.LastHandshake).Round(time.Second).String() + " ago"
		}
		if p.MTU != 0 {
			mtu = strconv.Itoa(p.MTU)
		}
		printf(w, "%s\t%s\t%s\t%s\n", p.Name, endpoint, handshake, mtu)
	}
	if len(s.Ports) > 0 {
		printf(w, "\nPORT\tFOR\tURL\tON THE HOST\n")
	}
	for _, p := range s.Ports {
		var addresses []string
		for _, address := range p.Addresses {
			addresses = append(addresses, address.String())
		}
		where := cmp.Or(strings.Join(addresses, ", "), p.Message())
		if p.Moved != "" {
			where += ", since " + p.Moved
		}
		printf(w, "%d/%s\t%s\t%s\t%s\n", p.Port, p.Protocol, untrusted.Text(p.Owner), cmp.Or(p.URL, "-"), where)
	}
	if len(s.Refusals) > 0 {
		printf(w, "\nREFUSED\tLAST\tWHAT\n")
	}
	for _, r := range s.Refusals {
		printf(w, "%d\t%s ago\t%s\n", r.Count, time.Since(r.At).Round(time.Second), r.Last)
	}
	if len(s.Notes) > 0 {
		printf(w, "\nNote: %s\n", strings.Join(s.Notes, "\nNote: "))
	}
}

func (a *app) list() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Aliases: []string{"ls"}, Short: "List your clusters", Args: cobra.NoArgs}
	format := addFormat(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		home, err := a.findHome()
		if err != nil {
			return err
		}
		list, err := cluster.List(cmd.Context(), home)
		if err != nil {
			return err
		}
		if len(list) == 0 && !format.json {
			a.progress.say("No clusters; kelp up creates one.")
			return nil
		}
		return format.print(a.Out, list, func(w io.Writer) {
			printf(w, "NAME\tSTATE\tAPI\n")
			for _, s := range list {
				printf(w, "%s\t%s\t%s\n", s.Name, s.State, cmp.Or(s.APIServer, "-"))
				if !s.Healthy && s.State != keeper.Stopped {
					a.progress.Note(s.Name + ": " + strings.Join(s.Problems, "; "))
				}
			}
		})
	}
	return cmd
}
