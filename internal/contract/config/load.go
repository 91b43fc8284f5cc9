package config

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"strings"

	"go.yaml.in/yaml/v3"
)

// The limits of a config file.
const (
	MaxSize = 1 << 20
	// These bound what aliases expand to. A value's size includes its path.
	maxDepth        = 32
	maxValues       = 100_000
	maxExpandedSize = 16 << 20
)

// Load reads and checks the file at path. Relative paths in it start at its
// folder, and ~ is home.
func Load(path, home string) (Config, error) {
	f, err := os.Open(path)
	if err != nil {
		return Config{}, fmt.Errorf("read the config: %w", err)
	}
	defer f.Close()
	dir, err := filepath.Abs(filepath.Dir(path))
	if err != nil {
		return Config{}, err
	}
	return Read(f, path, dir, home)
}

// Read is Load for a stream, which errors call name.
func Read(r io.Reader, name, dir, home string) (Config, error) {
	data, err := io.ReadAll(io.LimitReader(r, MaxSize+1))
	if err != nil {
		return Config{}, fmt.Errorf("read the config: %w", err)
	} else if len(data) > MaxSize {
		return Config{}, fmt.Errorf("%s: a config file may have at most %d bytes", name, MaxSize)
	}
	root, err := onlyDocument(data)
	if err != nil {
		return Config{}, fmt.Errorf("%s: %w", name, err)
	}

	var c Config
	d, shape := decoder{lines: map[string]int{}}, reflect.TypeFor[Config]()
	if isKind(root) {
		shape = reflect.TypeFor[kindCluster]()
	}
	tree := d.value(root, shape, "", 0)
	if d.exhausted() {
		return Config{}, fmt.Errorf("%s: the file expands to more than %d values or %d MiB", name, maxValues, maxExpandedSize>>20)
	}
	if isKind(root) {
		return fromKind(tree, &d, name)
	}
	// A file of another kind or version would otherwise be faulted field by field.
	if fields, ok := tree.(map[string]any); ok {
		err = checkHeader(fields["apiVersion"], fields["kind"])
	}
	if err = cmp.Or(err, errors.Join(d.errs...)); err == nil {
		err = convert(tree, &c)
	}
	if err == nil {
		for i, m := range c.Mounts {
			c.Mounts[i] = m.Resolve(dir, home)
		}
		for i, path := range c.Manifests {
			if strings.Contains(path, "://") {
				return Config{}, locate(fieldErrorf(fmt.Sprintf("manifests[%d]", i), "kelp reads no URL; download the file, and name that"), name, d.lines)
			}
			c.Manifests[i] = resolvePath(path, dir, home)
		}
		c.Images.resolvePaths(dir, home)
		c.CDI.resolvePaths(dir, home)
		c.Storage.SharedFolder = resolvePath(c.Storage.SharedFolder, dir, home)
		c.Snapshots.Folder = resolvePath(c.Snapshots.Folder, dir, home)
		err = c.Validate()
	}
	if err != nil {
		return Config{}, locate(err, name, d.lines)
	}
	c.APIVersion, c.Kind, c.zeros = "", "", zerosOf(tree)
	return c, nil
}

func onlyDocument(data []byte) (*yaml.Node, error) {
	var found *yaml.Node
	for documents := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var doc yaml.Node
		switch err := documents.Decode(&doc); {
		case errors.Is(err, io.EOF) && found == nil:
			return nil, fmt.Errorf("the file is empty; it needs at least apiVersion: %s", APIVersion)
		case errors.Is(err, io.EOF):
			return found, nil
		case err != nil:
			return nil, fmt.Errorf("not valid YAML: %s%s", strings.TrimPrefix(err.Error(), "yaml: "), pasteHint(data))
		case isNull(doc.Content[0]):
		case found != nil:
			return nil, fmt.Errorf("line %d: a config file has one document, and this is a second", doc.Line)
		default:
			found = doc.Content[0]
		}
	}
}

// pasteHint names what pasting from a page leaves behind, and is hard to see.
func pasteHint(data []byte) string {
	number := 0
	for line := range strings.Lines(string(data)) {
		number++
		switch {
		case strings.HasPrefix(line, "```"):
			return fmt.Sprintf("; line %d is a Markdown fence", number)
		case strings.HasPrefix(strings.TrimLeft(line, " "), "\t"):
			return fmt.Sprintf("; line %d is indented with a tab, and YAML wants spaces", number)
		case strings.ContainsRune(line, '\u00a0'):
			return fmt.Sprintf("; line %d has a no-break space", number)
		}
	}
	return ""
}

func convert(tree, into any) error {
	data, err := json.Marshal(tree)
	if err != nil {
		return err
	}
	return json.Unmarshal(data, into)
}

func checkHeader(apiVersion, kind any) error {
	switch {
	case apiVersion == nil:
		return fieldErrorf("apiVersion", "is required; add apiVersion: %s", APIVersion)
	case apiVersion != APIVersion:
		return fieldErrorf("apiVersion", "this kelp reads %s, not %q; of kind's files it reads %s", APIVersion, apiVersion, kindAPIVersion)
	case kind != nil && kind != "Cluster":
		return fieldErrorf("kind", "the only kind is Cluster, not %q", kind)
	}
	return nil
}

// locate starts each of the joined errors with the file and its field's line.
func locate(err error, name string, lines map[string]int) error {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		var errs []error
		for _, e := range joined.Unwrap() {
			errs = append(errs, locate(e, name, lines))
		}
		return errors.Join(errs...)
	}
	if field, ok := errors.AsType[*FieldError](err); ok {
		name = place(name, field.Path, lines)
	}
	return fmt.Errorf("%s: %w", name, err)
}

// place is FILE:LINE for a field. One that is missing has no line; its parent has.
func place(name, path string, lines map[string]int) string {
	for ; path != ""; path = path[:max(strings.LastIndexAny(path, ".["), 0)] {
		if line, ok := lines[path]; ok {
			return fmt.Sprintf("%s:%d", name, line)
		}
	}
	return name
}
