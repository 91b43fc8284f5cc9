// Package imagereport is what a node tells the host about its images, and about a load or a removal.
package imagereport

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"kelp/internal/sys/untrusted"
	"kelp/internal/sys/wire"
)

// The formats of what the host and the node's image commands say to each other.
// The node may be of an earlier release.
var (
	NamesFormat   = wire.Format[[]string]{MaxBytes: 16 << 20}
	ListFormat    = wire.Format[[]Image]{MaxBytes: 16 << 20, MaxValues: 1 << 19}
	LoadFormat    = wire.Format[Load]{MaxBytes: 16 << 20, MaxValues: 1 << 19}
	RemovalFormat = wire.Format[Removal]{MaxBytes: 16 << 20, MaxValues: 1 << 19}
)

// TagFlag begins the argument with which the host names an image that it loads.
const TagFlag = "--tag="

// AllFlag is the argument with which the host has loaded images pruned too.
const AllFlag = "--all"

// Image is one name of an image in the node.
type Image struct {
	Name string `json:"name"`
	// Digest is that of the manifest or index, as a registry would give it.
	Digest string `json:"digest"`
	// Size is the bytes of the layers and config, as they were received.
	Size int64 `json:"size"`
}

// Loaded is what one node made of an archive.
type Loaded struct {
	// Images are the names that pods can use from now on.
	Images  []string `json:"images"`
	Caveats []string `json:"caveats,omitempty"`
}

// Node is how the load went on one node.
type Node struct {
	Name   string `json:"name"`
	Loaded Loaded `json:"loaded"`
	Error  string `json:"error,omitempty"`
	// Away is set for a node that is not there, and catches up when it is back.
	Away bool `json:"away,omitempty"`
	// Older goes with Away, if the node is there but its kelp cannot do this.
	Older bool `json:"older,omitempty"`
}

// OlderNote is for such a node.
const OlderNote = "it runs an older kelp, and catches up when it is upgraded"

// Load is how it went on all. Its methods return text that is safe to print.
type Load struct {
	Nodes []Node `json:"nodes"`
	// Alone is set by a worker, which can load into no other node.
	Alone bool `json:"alone,omitempty"`
}

// UnmarshalJSON also reads the bare list of names that an earlier kelp's node,
// still running after an upgrade, answers with.
func (l *Load) UnmarshalJSON(data []byte) error {
	var names []string
	if json.Unmarshal(data, &names) == nil {
		*l = Load{Nodes: []Node{{Loaded: Loaded{Images: names}}}}
		return nil
	}
	type plain Load
	return json.Unmarshal(data, (*plain)(l))
}

// Succeeded counts the nodes that have the images.
func (l Load) Succeeded() (count int) {
	for _, node := range l.Nodes {
		if node.Error == "" && !node.Away {
			count++
		}
	}
	return count
}

// Images names the images that reached any node.
func (l Load) Images() []string {
	names, _ := l.collect(func(n Node) []string { return n.Loaded.Images })
	return names
}

// Notes are what the user should know about the nodes that succeeded.
func (l Load) Notes() []string {
	notes := l.byNode(func(n Node) []string {
		if n.Older {
			return []string{OlderNote}
		} else if n.Away {
			return []string{"it is down or out of reach, and catches up when it is back"}
		}
		return n.Loaded.Caveats
	})
	if l.Alone {
		notes = append(notes, "this node is a worker, so the other nodes' images stay as they are; to reach every node, run this on a control-plane node")
	}
	return notes
}

// Err says which nodes failed and why, and is nil if none did.
func (l Load) Err() error {
	faults := l.byNode(func(n Node) []string { return []string{n.Error} })
	switch {
	case len(faults) == 0:
		return nil
	case len(l.Nodes) == 1:
		return errors.New(faults[0])
	}
	failed := slices.DeleteFunc(slices.Clone(l.Nodes), func(n Node) bool { return n.Error == "" })
	return fmt.Errorf("%d of %d nodes failed:\n  %s", len(failed), len(l.Nodes), strings.Join(faults, "\n  "))
}

// Removal is how the removal of images went. The nodes' images are those that they removed.
type Removal struct {
	// Wanted are the full names of the images to remove.
	Wanted  []string `json:"wanted"`
	Outcome Load     `json:"outcome"`
}

// Err says which nodes failed, or else which images no node had.
func (r Removal) Err() error {
	if err := r.Outcome.Err(); err != nil {
		return err
	}
	removed := r.Outcome.Images()
	absent := slices.DeleteFunc(slices.Clone(r.Wanted), func(name string) bool { return slices.Contains(removed, name) })
	if len(absent) > 0 {
		return fmt.Errorf("there is no image %s; kelp image list shows the names", line(strings.Join(absent, " or ")))
	}
	return nil
}

// byNode has a line for each text, which begins with the nodes that gave it.
func (l Load) byNode(texts func(Node) []string) []string {
	lines, nodes := l.collect(texts)
	for i, text := range lines {
		if names := strings.Join(nodes[text], ", "); len(l.Nodes) > 1 {
			lines[i] = names + ": " + text
		}
	}
	return lines
}

// collect returns each text once, as one line, and the nodes that gave it.
func (l Load) collect(texts func(Node) []string) (order []string, nodes map[string][]string) {
	nodes = map[string][]string{}
	for _, node := range l.Nodes {
		for _, text := range texts(node) {
			if text == "" {
				continue
			}
			if text = line(text); nodes[text] == nil {
				order = append(order, text)
			}
			nodes[text] = append(nodes[text], line(node.Name))
		}
	}
	return order, nodes
}

// line keeps one node from writing a line in another's name.
func line(text string) string { return strings.ReplaceAll(untrusted.Text(text), "\n", "; ") }
