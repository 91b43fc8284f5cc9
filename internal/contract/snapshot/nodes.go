package snapshot

import (
	"archive/tar"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
)

// nodesPrefix and a node's name start the entries of that node's part.
const nodesPrefix = "nodes/"

var nodeName = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`) })

func partPrefix(node string) string {
	if node == "" {
		return ""
	}
	return nodesPrefix + node + "/"
}

// cutNode returns the other node whose entry h is, if any, and the entry as that node wrote it.
func cutNode(h *tar.Header) (node string, _ *tar.Header, _ error) {
	rest, inPart := strings.CutPrefix(h.Name, nodesPrefix)
	if !inPart {
		return "", h, nil
	}
	if node, _, _ = strings.Cut(rest, "/"); !nodeName().MatchString(node) {
		return "", nil, fmt.Errorf("the entry %.200q names no node", h.Name)
	} else if h.Typeflag == tar.TypeLink && !strings.HasPrefix(h.Linkname, partPrefix(node)) {
		return "", nil, fmt.Errorf("the entry %.200q is a hard link that leads out of its node", h.Name)
	}
	return node, renamed(h, func(name string) string { return strings.TrimPrefix(name, partPrefix(node)) }), nil
}

// renamed returns a copy of h with another name, and for a hard link another target.
func renamed(h *tar.Header, rename func(string) string) *tar.Header {
	moved := *h
	if moved.Name = rename(h.Name); h.Typeflag == tar.TypeLink {
		moved.Linkname = rename(h.Linkname)
	}
	return &moved
}

// CopyPart checks the archive that a node has sent, and writes it to that node's place
// in a snapshot. The node is not trusted: it can name nothing outside that place. With
// no name, it is the node that saves the snapshot, which writes its report later.
func CopyPart(out *tar.Writer, node string, part io.Reader) (Report, error) {
	write := copyTo(out)
	n := &nodeScan{node: node, check: newChecker(true), contents: new(Contents), visit: func(node string, h *tar.Header, content io.Reader) error {
		if node == "" && h.Name == ReportEntry {
			return nil
		}
		return write(node, h, content)
	}}
	archive := tar.NewReader(part)
	if err := eachEntry(archive, func(h *tar.Header) error { return n.add(h, archive) }); err != nil {
		return Report{}, err
	}
	return n.contents.Report, n.check.finish()
}

const partFailure = "read the node "

// PartError is the failure of a save in the middle of a node's part.
func PartError(node string, cause error) error {
	return fmt.Errorf("%s%s: %w", partFailure, node, cause)
}

// FailedPart returns the node of a PartError, of which only the text has left the
// node that saved. For any other error it returns "".
func FailedPart(err error) string {
	_, rest, _ := strings.Cut(err.Error(), partFailure)
	if node, _, _ := strings.Cut(rest, ":"); nodeName().MatchString(node) {
		return node
	}
	return ""
}

// Of returns what the snapshot has of another node, or with no name of the one that
// saved it. It is nil for a node that has no part.
func (s *Summary) Of(node string) *Contents {
	if node == "" {
		return &s.Contents
	}
	return s.Others[node]
}

// Saved names the other nodes that have a part, in order.
func (s *Summary) Saved() []string { return slices.Sorted(maps.Keys(s.Others)) }

// Unsaved names the other nodes that have none.
func (s *Summary) Unsaved() []string {
	return slices.DeleteFunc(slices.Clone(s.OtherNodes), func(node string) bool { return s.Others[node] != nil })
}
