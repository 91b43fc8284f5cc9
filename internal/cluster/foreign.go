package cluster

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	"kelp/internal/config"
	"kelp/internal/foreign"
	"kelp/internal/net/addrs"
	"kelp/internal/plan"
	"kelp/internal/state"
	"kelp/internal/untrusted"
)

// Bootstrap makes a start that of a worker of a cluster that is not kelp's.
type Bootstrap struct {
	// Kubeconfig is the content of the file at Path.
	Kubeconfig []byte
	Path       string
}

// fits refuses to turn an existing folder into something else.
func (b *Bootstrap) fits(c state.Cluster, old *state.Record) error {
	if b == nil || old == nil || old.Foreign() != nil {
		return nil
	}
	return fmt.Errorf("you have a %s called %q already; use another --name, or run %s first", old.Noun(), c.Name, Command(c, "delete"))
}

// foreignStanding is standing in a cluster that is not kelp's, and nil in any other.
type foreignStanding struct {
	node *foreign.Node
	// credential is set once this start has enrolled the node.
	credential []byte
}

// takeForeignStanding enrols the node if b is set, and brings the record up to date.
func takeForeignStanding(ctx context.Context, c state.Cluster, r *state.Record, b *Bootstrap, cfg config.Config, programs string, hostRanges []netip.Prefix, p Progress) (*foreignStanding, error) {
	if b == nil && r.Foreign() == nil {
		return nil, nil
	}
	if cfg.Network.DualStack {
		return nil, errors.New("network.dualStack: kelp joins Flannel over IPv4 alone")
	}
	st := &foreignStanding{}
	if b != nil {
		done := p.Step("Joining the cluster")
		e, err := enrol(ctx, programs, foreign.Request{Kubeconfig: b.Kubeconfig, Path: b.Path, Name: c.Name, MachineID: r.Node.MachineID, Config: cfg}, p)
		if err != nil {
			return nil, err
		}
		if old := r.Foreign(); old != nil && old.Server != e.Cluster.Server && !bytes.Equal(old.CA, e.Cluster.CA) {
			return nil, fmt.Errorf("the node %q has joined another cluster, at %s; use another --name, or run %s first", c.Name, old.Server, Command(c, "delete"))
		}
		if r.Addresses, err = foreignAddresses(e.Cluster, cfg.Network, hostRanges); err != nil {
			return nil, err
		}
		// Index 0 would make it the cluster's load balancer.
		r.Joined, st.credential = &state.Joined{Cluster: e.Cluster.Server, Index: 1, Worker: true, Foreign: &e.Cluster}, e.Credential
		done()
	}
	var err error
	st.node, err = r.Foreign().Place(ctx, cfg)
	return st, err
}

// foreignAddresses adds to the cluster's ranges those that only this node knows.
func foreignAddresses(f foreign.Cluster, n config.Network, hostRanges []netip.Prefix) (addrs.Plan, error) {
	wanted := wantedAddresses(n)
	wanted.IPv4.Pods, wanted.IPv4.Services = f.Pods, f.Services
	if slices.ContainsFunc([]netip.Prefix{f.Pods, f.Services}, n.NodeCIDR.Overlaps) {
		return wanted, fmt.Errorf("network.nodeCIDR: %s overlaps the cluster's pods (%s) or Services (%s); leave it out", n.NodeCIDR, f.Pods, f.Services)
	}
	return addrs.Choose(wanted, hostRanges)
}

// settle completes the plan and the node's files, and returns what to tell the user.
func (st *foreignStanding) settle(r *state.Record, n *plan.Node, files plan.Files) (notes []string) {
	if st == nil {
		return nil
	}
	n.Foreign, n.Index, n.Joined, n.Worker = st.node, r.Joined.Index, true, true
	if st.credential != nil {
		files[foreign.CredentialFile] = plan.File{Data: st.credential, Secret: true}
	}
	if a := n.Config.Network.PublishAddress; a != st.node.Address && !a.IsUnspecified() {
		notes = append(notes, fmt.Sprintf("the cluster expects NodePorts, host ports and hostNetwork pods at the node's address, where they are closed; --publish-address %s opens them", st.node.Address))
	}
	return notes
}

// enrol runs the part of joining that needs Kubernetes' libraries.
func enrol(ctx context.Context, programs string, r foreign.Request, p Progress) (*foreign.Enrolment, error) {
	request, err := json.Marshal(r)
	if err != nil {
		return nil, err
	}
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, filepath.Join(programs, "bin", "kelp-kube"), foreign.EnrolCommand)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(request), &stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	out, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, err
	}
	var last foreign.Report
	for reports := json.NewDecoder(out); ; {
		var next foreign.Report
		if reports.Decode(&next) != nil {
			break
		}
		if last = next; last.Note != "" {
			p.Note(untrusted.Text(last.Note))
		}
	}
	switch err := cmd.Wait(); {
	case ctx.Err() != nil:
		return nil, fmt.Errorf("%w while joining the cluster", context.Cause(ctx))
	case last.Enrolment == nil:
		return nil, errors.New(untrusted.Text(cmp.Or(last.Failure, fmt.Sprintf("kelp-kube %s ended: %v: %.2000s", foreign.EnrolCommand, err, &stderr))))
	}
	return last.Enrolment, nil
}
