package backup

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/core/images"

	"kelp/internal/contract/plan"
	"kelp/internal/contract/snapshot"
	"kelp/internal/node/daemons/nodeapi"
)

const withoutOthers = "add --other-nodes=false to save without what other nodes hold"

// checkOthers fails if another node has data that the snapshot should have and
// would lack. loaded are the images that it will have.
func checkOthers(ctx context.Context, n *plan.Node, parts snapshot.Parts, loaded []images.Image) (warnings []string, _ error) {
	if n.Member == nil || !parts.AllNodes || !parts.Volumes && !parts.Images {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	all, err := nodeapi.OthersHoldings(ctx, n)
	if err != nil && parts.Volumes {
		return nil, fmt.Errorf("the other nodes cannot be asked whether they hold data (%w); %s", errors.Unwrap(err), withoutOthers)
	} else if err != nil {
		return []string{"the other nodes could not be asked for images that were loaded into them alone"}, nil
	}
	return judgeOthers(all, parts, loaded)
}

func judgeOthers(all []nodeapi.Holdings, parts snapshot.Parts, loaded []images.Image) (warnings []string, _ error) {
	var faults []string
	for _, held := range all {
		for _, img := range loaded {
			if held.Images[img.Name] == img.Target.Digest.String() {
				delete(held.Images, img.Name)
			}
		}
		switch {
		case held.Err != nil && parts.Volumes:
			faults = append(faults, fmt.Sprintf("the node %s cannot be asked whether it holds data (%.200v)", held.Node, held.Err))
		case held.Err != nil:
			// A cluster that is losing nodes needs its objects saved most.
			warnings = append(warnings, fmt.Sprintf("the node %s could not be asked for images that were loaded into it alone", held.Node))
		case parts.Volumes && len(held.Volumes) > 0:
			faults = append(faults, fmt.Sprintf("the node %s has volumes (%s)", held.Node, few(held.Volumes)))
		case parts.Images && len(held.Images) > 0:
			faults = append(faults, fmt.Sprintf("the node %s has loaded images that this one lacks (%s)", held.Node, few(slices.Sorted(maps.Keys(held.Images)))))
		}
	}
	if len(faults) > 0 {
		return nil, fmt.Errorf("a snapshot has only this node's files, and %s; %s", few(faults), withoutOthers)
	}
	return warnings, nil
}

// few keeps a list short enough for a message.
func few(all []string) string {
	const shown = 4
	var texts []string
	for _, text := range all[:min(len(all), shown)] {
		texts = append(texts, fmt.Sprintf("%.600s", text))
	}
	if len(all) > shown {
		texts = append(texts, fmt.Sprintf("and %d more", len(all)-shown))
	}
	return strings.Join(texts, ", ")
}
