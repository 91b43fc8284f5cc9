package config

import (
	"cmp"
	"encoding"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// decoder walks a YAML tree beside the Go type that it must fit, and yields
// the same tree as JSON values. The YAML library's own strict mode names Go
// types in its errors; this one names the user's fields and lines.
type decoder struct {
	lines map[string]int
	errs  []error
	// values and bytes count the work so far, which aliases multiply.
	values, bytes int
}

func (d *decoder) spend(bytes int) { d.values, d.bytes = d.values+1, d.bytes+bytes }

func (d *decoder) exhausted() bool { return d.values > maxValues || d.bytes > maxExpandedSize }

// maxErrors keeps the report on a file that is no config at all short.
const maxErrors = 10

func (d *decoder) failf(path, format string, args ...any) any {
	d.spend(len(path))
	if len(d.errs) < maxErrors {
		d.errs = append(d.errs, fieldErrorf(cmp.Or(path, "the file"), format, args...))
	}
	return nil
}

func (d *decoder) value(n *yaml.Node, t reflect.Type, path string, depth int) any {
	if n.Kind == yaml.AliasNode {
		n = n.Alias
	}
	if d.spend(len(path) + len(n.Value)); d.exhausted() {
		return nil
	}
	if depth > maxDepth {
		return d.failf(path, "is nested more than %d levels deep", maxDepth)
	}
	text, isText := reflect.New(t).Interface().(encoding.TextUnmarshaler)
	free := t.Kind() == reflect.Interface
	switch {
	case isNull(n):
		return nil
	case t == reflect.TypeFor[Nodes]() && n.Kind == yaml.SequenceNode:
		return d.list(n, reflect.TypeFor[[]NodeSettings](), path, depth)
	case t == reflect.TypeFor[Nodes]():
		return d.scalar(n, reflect.TypeFor[int](), path)
	case isText:
		return d.text(n, text, path)
	case t.Kind() == reflect.Struct, t.Kind() == reflect.Map, free && n.Kind == yaml.MappingNode:
		return d.mapping(n, t, path, depth)
	case t.Kind() == reflect.Slice, free && n.Kind == yaml.SequenceNode:
		return d.list(n, t, path, depth)
	}
	return d.scalar(n, t, path)
}

func (d *decoder) mapping(n *yaml.Node, t reflect.Type, path string, depth int) any {
	if n.Kind != yaml.MappingNode {
		return d.failf(path, "want fields (name: value), not %s", describe(n))
	}
	out, merged := map[string]any{}, map[string]any{}
	for i := 0; i+1 < len(n.Content) && !d.exhausted(); i += 2 {
		key, value := n.Content[i], n.Content[i+1]
		if key.Tag == "!!merge" {
			d.merge(merged, value, t, path, depth+1)
			continue
		}
		child := strings.TrimPrefix(path+"."+key.Value, ".")
		d.lines[child] = key.Line
		childType, err := memberType(t, key.Value)
		if _, twice := out[key.Value]; twice {
			d.failf(child, "is given twice")
		} else if key.Kind != yaml.ScalarNode {
			d.failf(path, "a field's name must be text, not %s", describe(key))
		} else if err != nil {
			d.failf(child, "%v", err)
		} else if isNull(value) && t.Kind() == reflect.Map && (childType.Kind() == reflect.Bool || childType.Kind() == reflect.String) {
			// Unlike a field that is left out, this entry would count as false or "".
			d.failf(child, "has no value")
		} else {
			out[key.Value] = d.value(value, childType, child, depth+1)
		}
	}
	maps.Copy(merged, out)
	return merged
}

// merge adds the fields that << names: one mapping, or a list in which the
// earlier ones win.
func (d *decoder) merge(into map[string]any, n *yaml.Node, t reflect.Type, path string, depth int) {
	sources := []*yaml.Node{n}
	if n.Kind == yaml.SequenceNode {
		sources = n.Content
	}
	for _, source := range slices.Backward(sources) {
		switch fields := d.value(source, t, path, depth).(type) {
		case nil:
		case map[string]any:
			maps.Copy(into, fields)
		default:
			d.failf(path, "<< wants fields, or a list of them")
		}
	}
}

func (d *decoder) list(n *yaml.Node, t reflect.Type, path string, depth int) any {
	if n.Kind != yaml.SequenceNode {
		return d.failf(path, "want a list, not %s", describe(n))
	}
	if t.Kind() == reflect.Slice {
		t = t.Elem()
	}
	out := []any{}
	for i := 0; i < len(n.Content) && !d.exhausted(); i++ {
		child := fmt.Sprintf("%s[%d]", path, i)
		d.lines[child] = n.Content[i].Line
		out = append(out, d.value(n.Content[i], t, child, depth+1))
	}
	return out
}

func (d *decoder) text(n *yaml.Node, into encoding.TextUnmarshaler, path string) any {
	if n.Kind != yaml.ScalarNode {
		return d.failf(path, "want one value, not %s", describe(n))
	}
	err := into.UnmarshalText([]byte(n.Value))
	if err == nil {
		return n.Value
	}
	switch into.(type) {
	case *netip.Prefix:
		return d.failf(path, "%s is not a CIDR range such as 10.244.0.0/16", describe(n))
	case *netip.Addr:
		return d.failf(path, "%s is not an IP address", describe(n))
	}
	return d.failf(path, "%v", err)
}

func (d *decoder) scalar(n *yaml.Node, t reflect.Type, path string) any {
	v := reflect.New(t).Elem()
	isScalar := n.Kind == yaml.ScalarNode
	// The library would cut 80.5 down to 80.
	lossy := (v.CanInt() || v.CanUint()) && n.ShortTag() != "!!int"
	switch {
	case isScalar && t.Kind() == reflect.String, t.Kind() == reflect.Interface && n.ShortTag() == "!!timestamp":
		return n.Value
	case isScalar && !lossy && n.Decode(v.Addr().Interface()) == nil:
		if f, ok := v.Interface().(float64); ok && (math.IsInf(f, 0) || math.IsNaN(f)) {
			return d.failf(path, "%s is not a finite number", describe(n))
		}
		return v.Interface()
	case t.Kind() == reflect.Bool:
		return d.failf(path, "want true or false, not %s", describe(n))
	case v.CanUint():
		return d.failf(path, "want a whole number from 0 to %d, not %s", uint64(1)<<t.Bits()-1, describe(n))
	case v.CanInt():
		return d.failf(path, "want a whole number, not %s", describe(n))
	}
	return d.failf(path, "want one value, not %s", describe(n))
}

// memberType returns the type of the field or map entry called name.
func memberType(t reflect.Type, name string) (reflect.Type, error) {
	switch t.Kind() {
	case reflect.Interface:
		return t, nil
	case reflect.Map:
		return t.Elem(), nil
	}
	var names []string
	for _, field := range reflect.VisibleFields(t) {
		tag, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if tag == "" || tag == "-" {
			continue
		} else if tag == name {
			return field.Type, nil
		}
		names = append(names, tag)
	}
	if i := slices.IndexFunc(names, func(n string) bool { return strings.EqualFold(n, name) }); i >= 0 {
		return nil, fmt.Errorf("unknown field; it is spelled %s", names[i])
	}
	return nil, errors.New("unknown field; the fields here are " + strings.Join(names, ", "))
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.ShortTag() == "!!null" }

func describe(n *yaml.Node) string {
	switch n.Kind {
	case yaml.MappingNode:
		return "fields"
	case yaml.SequenceNode:
		return "a list"
	}
	return fmt.Sprintf("%.60q", n.Value)
}
