// Package kubeconfig adds a cluster to the user's kubeconfig and takes it out
// again. It edits the YAML tree, so comments and fields that kelp does not know
// stay, and it takes the same lock as kubectl.
package kubeconfig

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"go.yaml.in/yaml/v3"

	"kelp/internal/contract/pki"
)

// Entry is one cluster, its user and the context that joins them, all called Name.
type Entry struct {
	Name   string
	Server string
	// CA, Cert and Key are PEM.
	CA   []byte
	Cert []byte
	Key  []byte
}

const currentContext = "current-context"

// sections are a kubeconfig's lists, with the key under which an item holds its fields.
var sections = [][2]string{{"clusters", "cluster"}, {"contexts", "context"}, {"users", "user"}}

// document is a parsed kubeconfig.
type document struct {
	file, root *yaml.Node
	// isJSON is set for a file that programs may read as JSON.
	isJSON bool
}

func parse(data []byte) (document, error) {
	var file yaml.Node
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	if err := decoder.Decode(&file); err != nil && !errors.Is(err, io.EOF) {
		return document{}, err
	}
	for {
		var extra any
		if err := decoder.Decode(&extra); errors.Is(err, io.EOF) {
			break
		} else if err != nil || extra != nil {
			return document{}, errors.New("it has more than one YAML document")
		}
	}
	if len(file.Content) == 0 || file.Content[0].ShortTag() == "!!null" {
		// All that such a file holds is comments, which the parser drops.
		comments := bytes.TrimSpace(bytes.ReplaceAll(bytes.TrimPrefix(data, []byte("\ufeff")), []byte("\r"), nil))
		file = yaml.Node{Kind: yaml.DocumentNode, Content: []*yaml.Node{{Kind: yaml.MappingNode}}}
		if bytes.HasPrefix(comments, []byte("#")) {
			file.HeadComment = string(comments)
		}
		set(file.Content[0], "apiVersion", text("v1"))
		set(file.Content[0], "kind", text("Config"))
	}
	doc := document{&file, file.Content[0], json.Valid(bytes.TrimPrefix(data, []byte("\ufeff")))}
	if doc.root.Kind != yaml.MappingNode {
		return doc, errors.New("it is not a kubeconfig")
	}
	if kind := value(doc.root, "kind"); kind != "" && kind != "Config" {
		return doc, fmt.Errorf("it is a %s, not a kubeconfig", kind)
	}
	for _, section := range sections {
		if list := get(doc.root, section[0]); list != nil && list.Kind != yaml.SequenceNode && list.ShortTag() != "!!null" {
			return doc, fmt.Errorf("line %d: %s is not a list", list.Line, section[0])
		}
	}
	return doc, nil
}

func (d document) render() ([]byte, error) {
	if d.isJSON {
		var fields any
		if err := d.root.Decode(&fields); err != nil {
			return nil, err
		}
		out, err := json.MarshalIndent(fields, "", "    ")
		return append(out, '\n'), err
	}
	var out bytes.Buffer
	encoder := yaml.NewEncoder(&out)
	encoder.SetIndent(2)
	encoder.CompactSeqIndent()
	err := errors.Join(encoder.Encode(d.file), encoder.Close())
	return out.Bytes(), err
}

// fields returns the fields of the named item, or nil.
func (d document) fields(section [2]string, name string) *yaml.Node {
	if list := get(d.root, section[0]); list != nil {
		for _, item := range list.Content {
			if value(item, "name") == name {
				return get(item, section[1])
			}
		}
	}
	return nil
}

// holds reports whether the document's entry of that name is for e's cluster,
// which the ID in its authority tells. Another state folder may have used the name since.
func (d document) holds(e Entry) bool {
	ca, _ := base64.StdEncoding.DecodeString(value(d.fields(sections[0], e.Name), "certificate-authority-data"))
	return pki.SameCluster(pki.DER(ca), pki.DER(e.CA))
}

// put sets e's own fields. Others, such as the context's namespace, stay.
func (d document) put(e Entry) {
	encode := base64.StdEncoding.EncodeToString
	for i, pairs := range [][]string{
		{"server", e.Server, "certificate-authority-data", encode(e.CA)},
		{"cluster", e.Name, "user", e.Name},
		{"client-certificate-data", encode(e.Cert), "client-key-data", encode(e.Key)},
	} {
		fields := d.fields(sections[i], e.Name)
		if fields == nil || fields.Kind != yaml.MappingNode {
			fields = d.add(sections[i], e.Name)
		}
		for pair := range slices.Chunk(pairs, 2) {
			set(fields, pair[0], text(pair[1]))
		}
	}
}

func (d document) add(section [2]string, name string) (fields *yaml.Node) {
	d.drop(section, name)
	list := get(d.root, section[0])
	if list == nil || len(list.Content) == 0 {
		list = &yaml.Node{Kind: yaml.SequenceNode}
		set(d.root, section[0], list)
	}
	item, fields := &yaml.Node{Kind: yaml.MappingNode}, &yaml.Node{Kind: yaml.MappingNode}
	set(item, "name", text(name))
	set(item, section[1], fields)
	list.Content = append(list.Content, item)
	return fields
}

func (d document) drop(section [2]string, name string) {
	if list := get(d.root, section[0]); list != nil {
		list.Content = slices.DeleteFunc(list.Content, func(item *yaml.Node) bool { return value(item, "name") == name })
	}
}

func (d document) remove(name string) {
	for _, section := range sections {
		d.drop(section, name)
	}
	if value(d.root, currentContext) == name {
		d.use("")
	}
}

func (d document) use(name string) { set(d.root, currentContext, text(name)) }

func text(s string) *yaml.Node { return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: s} }

func index(mapping *yaml.Node, key string) int {
	if mapping != nil && mapping.Kind == yaml.MappingNode {
		for i := 0; i+1 < len(mapping.Content); i += 2 {
			if mapping.Content[i].Value == key {
				return i + 1
			}
		}
	}
	return -1
}

func get(mapping *yaml.Node, key string) *yaml.Node {
	if i := index(mapping, key); i >= 0 {
		return mapping.Content[i]
	}
	return nil
}

func value(mapping *yaml.Node, key string) string {
	if n := get(mapping, key); n != nil {
		return n.Value
	}
	return ""
}

func set(mapping *yaml.Node, key string, n *yaml.Node) {
	if i := index(mapping, key); i >= 0 {
		n.LineComment = mapping.Content[i].LineComment
		mapping.Content[i] = n
	} else {
		mapping.Content = append(mapping.Content, text(key), n)
	}
}
