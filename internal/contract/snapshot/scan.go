package snapshot

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/owners"
	"kelp/internal/sys/untrusted"
)

// scan checks and visits the entries after the manifest.
func scan(archive *tar.Reader, visit visitor) (*Summary, error) {
	s := &Summary{Others: map[string]*Contents{}}
	own := &nodeScan{check: newChecker(false), contents: &s.Contents, visit: visit}
	// part is the other node whose entries have begun, and not yet ended.
	var part *nodeScan
	var reports int64
	err := eachEntry(archive, func(h *tar.Header) (err error) {
		node, h, err := cutNode(h)
		if err != nil {
			return err
		} else if h.Name == ReportEntry {
			reports += min(h.Size, maxJSON)
		}
		switch {
		case reports > maxReports:
			return fmt.Errorf("its nodes' reports have more than %d MiB", maxReports>>20)
		case part != nil && part.node != node:
			return fmt.Errorf("the part of the node %s lacks %s", part.node, ReportEntry)
		case node == "":
			return own.add(h, archive)
		case part != nil:
		case s.Others[node] != nil || own.ended():
			return fmt.Errorf("the part of the node %s comes twice, or after the end", node)
		case len(s.Others) == maxNodes:
			return fmt.Errorf("it has more than %d nodes", maxNodes)
		default:
			s.Others[node] = new(Contents)
			part = &nodeScan{node: node, check: newChecker(true), contents: s.Others[node], visit: visit}
		}
		if err := part.add(h, archive); err != nil {
			return fmt.Errorf("in the part of the node %s, %w", node, err)
		} else if part.ended() {
			part = nil
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	s.CA = own.ca
	return s, own.check.finish()
}

func eachEntry(archive *tar.Reader, visit func(*tar.Header) error) error {
	for {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if errors.Is(err, tar.ErrHeader) {
			return fmt.Errorf("it is corrupt (%w)", err)
		} else if err != nil {
			return err
		} else if err := visit(h); err != nil {
			return err
		}
	}
}

// complete adds the manifest to what scan has found.
func (s *Summary) complete(m Manifest) error {
	s.Manifest, s.Machine = m, Machine{m.Architecture, m.SingleID}
	if s.Others[m.Node] != nil {
		return fmt.Errorf("it has the node %s twice", m.Node)
	}
	return nil
}

// nodeScan takes one node's entries.
type nodeScan struct {
	node     string
	check    *checker
	visit    visitor
	contents *Contents
	ca       []byte
}

func (n *nodeScan) ended() bool { return n.check.kind(ReportEntry) != 0 }

func (n *nodeScan) add(h *tar.Header, content io.Reader) error {
	h, err := n.check.admit(h)
	if err != nil {
		return err
	}
	if registryBlob.MatchString(h.Name) {
		return visitBlob(h, content, n.visit)
	}
	if content, err = n.note(h, content); err != nil {
		return err
	}
	return n.visit(n.node, h, content)
}

// note adds an entry to the contents, and returns its content.
func (n *nodeScan) note(h *tar.Header, content io.Reader) (io.Reader, error) {
	c := n.contents
	if strings.HasPrefix(h.Name, ImagesPrefix) {
		c.ImageBytes += h.Size
	}
	c.HasFiles = c.HasFiles || h.Typeflag != tar.TypeDir && IsVolume("/"+h.Name) && !MadeByNode("/"+h.Name, h.Size == 0)
	if h.Name != ReportEntry && Keys[h.Name] != nodefs.CACert {
		uid, gid := owners.Highest(uint32(h.Uid), uint32(h.Gid), attributesOf(h))
		if uid > c.UID.ID {
			c.UID = Owner{uid, "/" + h.Name}
		}
		if gid > c.GID.ID {
			c.GID = Owner{gid, "/" + h.Name}
		}
		return content, nil
	}
	text, err := io.ReadAll(content)
	if err != nil {
		return nil, err
	}
	if h.Name != ReportEntry {
		n.ca = text
	} else if err := json.Unmarshal(text, &c.Report); err != nil {
		return nil, fmt.Errorf("its %s is corrupt", ReportEntry)
	}
	c.makePrintable()
	return bytes.NewReader(text), nil
}

func (r *Report) makePrintable() {
	if more := len(r.Warnings) - maxWarnings; more > 0 {
		r.Warnings = append(r.Warnings[:maxWarnings], fmt.Sprintf("there were %d more warnings", more))
	}
	printable := func(text string) string { return fmt.Sprintf("%.*s", maxText, untrusted.Text(text)) }
	r.Machine.Architecture = printable(r.Machine.Architecture)
	for _, texts := range [][]string{r.OtherNodes, r.Unanswered, r.LoadedImages, r.Warnings} {
		for i := range texts {
			texts[i] = printable(texts[i])
		}
	}
}

func attributesOf(h *tar.Header) map[string][]byte {
	attributes := map[string][]byte{}
	for key, value := range h.PAXRecords {
		if name, ok := strings.CutPrefix(key, AttributePrefix); ok {
			attributes[name] = []byte(value)
		}
	}
	return attributes
}
