// Package setup is what kelp up has a control-plane node put into the API once the
// cluster is up: its nodes' labels and taints, the registry's address, and the user's manifests.
package setup

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"kelp/internal/contract/config"
	"kelp/internal/sys/wire"
)

// Command is the command of kelp-kube that reads a Request.
const Command = "setup"

// Request is what the API should have. What an earlier one had, and this one lacks, is
// removed, except for objects.
type Request struct {
	// Nodes are by name.
	Nodes    map[string]config.NodeSettings `json:"nodes,omitempty"`
	Registry config.LocalRegistry           `json:"registry,omitzero"`
	Objects  []Object                       `json:"objects,omitempty"`
}

// Format is that of Command's input.
var Format = wire.Format[Request]{MaxBytes: 256 << 20}

// Object is one document of a manifest.
type Object struct {
	// Place is FILE:LINE.
	Place string `json:"place"`
	// Text is YAML or JSON, as the user wrote it. Kubernetes has its own rules for
	// what is a number or a boolean, so only the node reads the values.
	Text []byte `json:"text"`
}

// Parse splits a manifest into its objects as kubectl does, and checks what needs no cluster.
func Parse(file string, data []byte) (objects []Object, _ error) {
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	if !bytes.HasSuffix(data, []byte("\n")) {
		data = append(data, '\n')
	}
	var text []byte
	number, before := 0, 0
	for line := range bytes.Lines(append(data, "---"...)) {
		number++
		if rest, ok := bytes.CutPrefix(line, []byte("---")); !ok || !isBlank(rest) {
			text = append(text, line...)
			continue
		}
		if first, err := check(text); err != nil {
			// The library counts lines from the start of what it gets.
			if _, placed := check(append(bytes.Repeat([]byte("\n"), before), text...)); !errors.Is(err, errNoObject) {
				return nil, fmt.Errorf("%s: not valid YAML: %s", file, strings.TrimPrefix(placed.Error(), "yaml: "))
			}
			return nil, fmt.Errorf("%s:%d: %w", file, before+first, err)
		} else if first > 0 {
			objects = append(objects, Object{fmt.Sprintf("%s:%d", file, before+first), text})
		}
		text, before = nil, number
	}
	return objects, nil
}

// isBlank reports whether text has at most a comment.
func isBlank(text []byte) bool {
	text = bytes.TrimSpace(text)
	return len(text) == 0 || text[0] == '#'
}

var errNoObject = errors.New("an object needs an apiVersion, a kind and a metadata.name, and a line with only --- before the next")

// check returns the line on which a document's object begins, or 0 if it is empty.
func check(text []byte) (line int, err error) {
	var header struct {
		APIVersion string `yaml:"apiVersion"`
		Kind       string
		Metadata   struct{ Name string }
	}
	if line = 1; json.Valid(text) {
		err = json.Unmarshal(text, &header)
	} else {
		var doc yaml.Node
		documents := yaml.NewDecoder(bytes.NewReader(text))
		if err := documents.Decode(&doc); errors.Is(err, io.EOF) {
			return 0, nil
		} else if err != nil {
			return 0, err
		}
		if line, err = doc.Content[0].Line, doc.Decode(&header); !errors.Is(documents.Decode(new(yaml.Node)), io.EOF) {
			return line, errNoObject
		}
	}
	if err != nil || header.APIVersion == "" || header.Kind == "" || header.Metadata.Name == "" && !strings.HasSuffix(header.Kind, "List") {
		return line, errNoObject
	}
	return line, nil
}
