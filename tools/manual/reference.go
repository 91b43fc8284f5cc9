package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/google/jsonschema-go/jsonschema"
)

const referenceHead = `<!-- make generate writes this page from the types in internal/contract/config. -->
# Configuration reference

This page lists every field of the file that ` + "`kelp up --config`" + ` reads. [Configuration](configuration.md) has examples, and
the [glossary](glossary.md) explains kelp's terms. A boolean is false unless you set it.
`

// configDocs returns the generated files of docs, by name.
func configDocs(sourceDir string) (map[string][]byte, error) {
	schema, err := configSchema(sourceDir)
	if err != nil {
		return nil, err
	}
	text, err := json.MarshalIndent(schema, "", "  ")
	return map[string][]byte{"config.schema.json": append(text, '\n'), "reference.md": reference(schema)}, err
}

// reference has a table of the plain fields, and then one for each section.
func reference(schema *jsonschema.Schema) []byte {
	const tableHead = "\n| Field | Type | Meaning |\n|---|---|---|\n"
	var plain, sections bytes.Buffer
	for _, name := range schema.PropertyOrder {
		p := schema.Properties[name]
		if fields, prefix := members(p, name); fields == nil {
			writeRow(&plain, schema, name, "")
		} else {
			fmt.Fprintf(&sections, "\n## %s\n\n%s\n%s", name, p.Description, tableHead)
			writeRows(&sections, fields, prefix)
		}
	}
	return slices.Concat([]byte(referenceHead+tableHead), plain.Bytes(), sections.Bytes())
}

// members returns the object that s is or holds, and how its fields' paths start.
func members(s *jsonschema.Schema, path string) (*jsonschema.Schema, string) {
	switch {
	case s.Properties != nil:
		return s, path + "."
	case s.Items != nil:
		return members(s.Items, path+"[]")
	case s.AdditionalProperties != nil:
		return members(s.AdditionalProperties, path+".NAME")
	}
	return nil, ""
}

func writeRows(out *bytes.Buffer, parent *jsonschema.Schema, prefix string) {
	for _, name := range parent.PropertyOrder {
		writeRow(out, parent, name, prefix)
		if fields, prefix := members(parent.Properties[name], prefix+name); fields != nil {
			writeRows(out, fields, prefix)
		}
	}
}

func writeRow(out *bytes.Buffer, parent *jsonschema.Schema, name, prefix string) {
	p := parent.Properties[name]
	kind := typeName(p)
	if slices.Contains(parent.Required, name) {
		kind += "; required"
	}
	fmt.Fprintf(out, "| `%s%s` | %s | %s |\n", prefix, name, kind, strings.ReplaceAll(p.Description, "|", `\|`))
}

func typeName(s *jsonschema.Schema) string {
	switch {
	case s.Enum != nil:
		var values []string
		for _, v := range s.Enum {
			values = append(values, fmt.Sprintf("`%s`", v))
		}
		return strings.Join(values, ", ")
	case s.Types == nil:
		return "value"
	case s.Items != nil:
		return "list of " + typeName(s.Items) + "s"
	case s.Properties == nil && s.AdditionalProperties != nil:
		return "map of " + typeName(s.AdditionalProperties) + "s"
	}
	return s.Types[0]
}
