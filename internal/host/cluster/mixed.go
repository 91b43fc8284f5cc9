package cluster

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/config"
	"kelp/internal/contract/mixed"
	"kelp/internal/contract/plan"
	"kelp/internal/host/join"
	"kelp/internal/host/state"
	"kelp/internal/sys/untrusted"
)

// joinMixed finds the node's place in a cluster that is not kelp's, and enrols
// it there if the user gave a way to.
func (s *start) joinMixed(ctx context.Context) (err error) {
	if s.config.Network.DualStack {
		return errors.New("network.dualStack: kelp joins Flannel over IPv4 alone")
	}
	if s.options.Bootstrap != nil {
		if err := s.enrolInMixed(ctx, s.options.Bootstrap); err != nil {
			return err
		}
	}
	s.around.mixed, err = join.Place(ctx, *s.record.Joined.Mixed, s.config)
	return err
}

func (s *start) enrolInMixed(ctx context.Context, b *Bootstrap) error {
	c, r := s.cluster, &s.record
	done := s.progress.Step("Joining the cluster")
	request := mixed.Request{Kubeconfig: b.Kubeconfig, Path: b.Path, Name: c.Name, MachineID: r.Node.MachineID, Config: s.config}
	e, err := enrol(ctx, s.programs.Dir, request, s.progress)
	if err != nil {
		return err
	}
	if r.Role().IsMixed() {
		if old := r.Joined.Mixed; old.Server != e.Cluster.Server && !bytes.Equal(old.CA, e.Cluster.CA) {
			return fmt.Errorf("the node %q has joined another cluster, at %s; use another --name, or run %s first", c.Name, old.Server, Command(c, "delete"))
		}
	}
	if r.Addresses, err = mixedAddresses(e.Cluster, s.config.Network, s.hostRanges); err != nil {
		return err
	}
	// Index 0 is for the node with which a cluster began.
	r.Joined = &state.Joined{Cluster: e.Cluster.Server, Index: 1, Worker: true, Mixed: &e.Cluster}
	if e.Credential != nil {
		s.files[mixed.CredentialFile] = plan.File{Data: e.Credential, Secret: true}
	}
	done()
	return nil
}

// mixedAddresses adds to the cluster's ranges those that only this node knows.
func mixedAddresses(f mixed.Cluster, n config.Network, hostRanges []netip.Prefix) (addrs.Plan, error) {
	wanted := wantedAddresses(n)
	wanted.IPv4.Pods, wanted.IPv4.Services = f.Pods, f.Services
	if slices.ContainsFunc([]netip.Prefix{f.Pods, f.Services}, n.NodeCIDR.Overlaps) {
		return wanted, fmt.Errorf("network.nodeCIDR: %s overlaps the cluster's pods (%s) or Services (%s); leave it out", n.NodeCIDR, f.Pods, f.Services)
	}
	return addrs.Choose(wanted, hostRanges)
}

// enrol runs the part of joining that needs Kubernetes' libraries.
func enrol(ctx context.Context, programs string, r mixed.Request, p Progress) (*mixed.Enrolment, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, filepath.Join(programs, "bin", "kelp-kube"), mixed.EnrolCommand)
	cmd.Stdin, cmd.Stderr = mixed.RequestFormat.Input(r), &stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	out, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, err
	}
	var last mixed.Report
	for reports := mixed.ReportFormat.NewReader(out); ; {
		next, err := reports.Read()
		if err != nil {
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
		return nil, errors.New(untrusted.Text(cmp.Or(last.Failure, fmt.Sprintf("kelp-kube %s ended: %v: %.2000s", mixed.EnrolCommand, err, &stderr))))
	}
	return last.Enrolment, nil
}
