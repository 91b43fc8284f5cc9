package main

import (
	"cmp"
	"encoding"
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"

	"github.com/google/jsonschema-go/jsonschema"

	"kelp/internal/contract/config"
)

// comments holds a package's doc comments, by TYPE and by TYPE.FIELD.
type comments map[string]string

func readComments(dir string) (comments, error) {
	names, err := filepath.Glob(filepath.Join(dir, "*.go"))
	if err != nil {
		return nil, err
	}
	found := comments{}
	for _, name := range names {
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, parser.ParseComments)
		if err != nil {
			return nil, err
		}
		for _, decl := range file.Decls {
			if decl, ok := decl.(*ast.GenDecl); ok && decl.Tok == token.TYPE {
				found.add(decl)
			}
		}
	}
	return found, nil
}

func (c comments) add(decl *ast.GenDecl) {
	for _, spec := range decl.Specs {
		spec := spec.(*ast.TypeSpec)
		c[spec.Name.Name] = cmp.Or(spec.Doc, decl.Doc).Text()
		if s, ok := spec.Type.(*ast.StructType); ok {
			for _, field := range s.Fields.List {
				for _, name := range field.Names {
					c[spec.Name.Name+"."+name.Name] = field.Doc.Text()
				}
			}
		}
	}
}

// A schemaBuilder describes types as the config's decoder reads them.
type schemaBuilder struct {
	comments comments
	errs     []error
}

func configSchema(sourceDir string) (*jsonschema.Schema, error) {
	found, err := readComments(sourceDir)
	if err != nil {
		return nil, err
	}
	b := schemaBuilder{comments: found}
	s := b.of(reflect.TypeFor[config.Config]())
	s.Schema, s.Title = "http://json-schema.org/draft-07/schema#", "The config file of kelp up"
	s.Required, s.Types = []string{"apiVersion"}, []string{"object"}
	return s, errors.Join(b.errs...)
}

func (b *schemaBuilder) of(t reflect.Type) *jsonschema.Schema {
	switch v := reflect.New(t).Elem(); {
	case reflect.PointerTo(t).Implements(reflect.TypeFor[encoding.TextUnmarshaler]()), t.Kind() == reflect.String:
		return &jsonschema.Schema{Types: []string{"string"}}
	case t == reflect.TypeFor[config.Nodes]():
		s := b.of(reflect.TypeFor[[]config.NodeSettings]())
		s.Types = append(s.Types, "integer")
		return s
	case t.Kind() == reflect.Bool:
		return &jsonschema.Schema{Types: []string{"boolean"}}
	case v.CanUint():
		return &jsonschema.Schema{Types: []string{"integer"}, Minimum: new(0.0), Maximum: new(float64(uint64(1)<<t.Bits() - 1))}
	case v.CanInt():
		return &jsonschema.Schema{Types: []string{"integer"}}
	case t.Kind() == reflect.Slice:
		return &jsonschema.Schema{Types: []string{"array", "null"}, Items: b.of(t.Elem())}
	case t.Kind() == reflect.Map:
		values := b.of(t.Elem())
		if t.Elem().Kind() == reflect.String {
			// As in flags: {v: 4}.
			values.Types = append(values.Types, "number", "boolean")
		}
		return &jsonschema.Schema{Types: []string{"object", "null"}, AdditionalProperties: values}
	case t.Kind() == reflect.Struct:
		s := &jsonschema.Schema{
			Types: []string{"object", "null"}, Properties: map[string]*jsonschema.Schema{},
			AdditionalProperties: &jsonschema.Schema{Not: &jsonschema.Schema{}},
		}
		b.addFields(s, t)
		return s
	}
	return &jsonschema.Schema{}
}

func (b *schemaBuilder) addFields(s *jsonschema.Schema, t reflect.Type) {
	for field := range t.Fields() {
		name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
		if field.Anonymous && name == "" {
			b.addFields(s, field.Type)
		}
		if name == "" || name == "-" {
			continue
		}
		p := b.of(field.Type)
		text := cmp.Or(b.comments[t.Name()+"."+field.Name], b.comments[field.Type.Name()])
		if text == "" {
			b.errs = append(b.errs, fmt.Errorf("config.%s.%s needs a comment, which users will read", t.Name(), field.Name))
		}
		p.Description = forUsers(text, field, t)
		for value := range strings.FieldsSeq(field.Tag.Get("enum")) {
			p.Enum = append(p.Enum, value)
		}
		if options == "" {
			s.Required = append(s.Required, name)
		}
		s.Properties[name], s.PropertyOrder = p, append(s.PropertyOrder, name)
	}
}

var (
	firstWord = regexp.MustCompile(`^\w+`)
	// A name of one word, such as Port or IPv6, may be meant as that word.
	goName = regexp.MustCompile(`\b(?:ID|[A-Z])[a-z]+[A-Z]\w*`)
)

// forUsers spells the Go names in a field's comment as the file does.
func forUsers(comment string, field reflect.StructField, parent reflect.Type) string {
	spell := func(word string) string {
		if word == field.Type.Name() {
			word = field.Name
		}
		f, _ := parent.FieldByName(word)
		name, _, _ := strings.Cut(f.Tag.Get("json"), ",")
		if name == "" {
			return word
		}
		return "`" + name + "`"
	}
	text := strings.Join(strings.Fields(comment), " ")
	return goName.ReplaceAllStringFunc(firstWord.ReplaceAllStringFunc(text, spell), spell)
}
