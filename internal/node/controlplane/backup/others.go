package backup

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"kelp/internal/contract/plan"
	"kelp/internal/contract/snapshot"
	"kelp/internal/contract/snapshotpack"
	"kelp/internal/node/daemons/nodeapi"
	"kelp/internal/node/settings"
)

const withoutAbsent = "add --partial to save without what cannot be reached"

// findOthers returns the other nodes that can give their parts. It fails, before anything
// is read, if the snapshot would lack volumes that the request does not let it go without.
func findOthers(ctx context.Context, n *plan.Node, request snapshot.Request, report *snapshot.Report) (ready []nodeapi.Peer, listed bool, _ error) {
	if n.Member == nil || !request.AllNodes {
		return nil, true, nil
	}
	// A cluster that is losing nodes needs its objects saved most.
	lenient := request.Partial || !request.Volumes
	peers, err := nodeapi.SnapshotPeers(ctx, n)
	if err != nil && !lenient {
		return nil, false, fmt.Errorf("the other nodes cannot be listed (%w); %s", err, withoutAbsent)
	}
	if i := slices.IndexFunc(peers, nodeapi.Peer.HasRegistry); i >= 0 && request.Images {
		if now, err := settings.Load(); err == nil && !now.Config.Registry.Enabled {
			report.Warnings = append(report.Warnings, fmt.Sprintf("the cluster's registry was left out, since it is on the node %s and not on %s; kelp up --registry gives a node a copy", peers[i].Name, n.Name))
		}
	}
	for _, name := range request.Skip {
		if err == nil && !slices.ContainsFunc(peers, func(peer nodeapi.Peer) bool { return peer.Name == name }) {
			return nil, true, fmt.Errorf("--skip-node: the cluster has no other node %q", name)
		}
	}
	var faults []string
	for _, peer := range peers {
		if peer.Err == nil && !slices.Contains(request.Skip, peer.Name) {
			ready = append(ready, peer)
			continue
		}
		report.Unanswered = append(report.Unanswered, peer.Name)
		if !slices.Contains(request.Skip, peer.Name) {
			faults = append(faults, fmt.Sprintf("the node %s cannot give its volumes (%.200v)", peer.Name, peer.Err))
		}
	}
	if len(faults) > 0 && !lenient {
		return nil, true, fmt.Errorf("%s; %s, or run kubectl delete node for a node that is gone for good", few(faults), withoutAbsent)
	}
	return ready, err == nil, nil
}

// saveOthers reads one node at a time, so that each is paused only for its own files.
func saveOthers(ctx context.Context, peers []nodeapi.Peer, request snapshot.Request, p *snapshotpack.Packer) error {
	for _, peer := range peers {
		if err := peer.ReadPart(ctx, request, func(part io.Reader) error { return p.Part(peer.Name, part) }); err != nil {
			return snapshot.PartError(peer.Name, err)
		}
	}
	return nil
}

// few keeps a list short enough for a message.
func few(all []string) string {
	const shown = 4
	if len(all) > shown {
		all = append(all[:shown:shown], fmt.Sprintf("and %d more", len(all)-shown))
	}
	return strings.Join(all, ", ")
}
