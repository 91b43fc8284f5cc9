package main

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/google/jsonschema-go/jsonschema"
	"go.yaml.in/yaml/v3"

	"kelp/internal/contract/config"
)

const docsDir = "../../docs"

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path ...string) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	check(t, err)
	return data
}

func TestGeneratedDocsAreCurrent(t *testing.T) {
	files, err := configDocs("../../internal/contract/config")
	check(t, err)
	for name, want := range files {
		if !bytes.Equal(read(t, docsDir, name), want) {
			t.Errorf("docs/%s differs from the types in internal/contract/config; run: make generate", name)
		}
	}
}

// verdicts returns what the schema and what kelp say of a config file.
func verdicts(t *testing.T, file string) (bySchema, byKelp error) {
	t.Helper()
	var schema jsonschema.Schema
	check(t, json.Unmarshal(read(t, docsDir, "config.schema.json"), &schema))
	resolved, err := schema.Resolve(nil)
	check(t, err)
	var tree any
	check(t, yaml.Unmarshal([]byte(file), &tree))
	_, byKelp = config.Read(strings.NewReader(file), "example", "/work", "/home/ann")
	return resolved.Validate(tree), byKelp
}

const header = "apiVersion: kelp/v1\n"

func TestSchemaAgreesWithKelp(t *testing.T) {
	for file, valid := range map[string]bool{
		header + "network:": true,
		header + "kubelet: {flags: {v: 4}, config: {a: [b]}}":   true,
		header + "network: {driver: pasta, podCIDR: 9.0.0.0/8}": true,
		"runtime: runc":                                  false,
		"apiVersion: kelp/v2":                            false,
		header + "runtime: runsc":                        false,
		header + "network: {podCidr: 10.0.0.0/16}":       false,
		header + "apiServer: {port: 65536}":              false,
		header + "mounts: [{node: /src}]":                false,
		header + "featureGates: {EventedPLEG: 1}":        false,
		header + "images: {registries: {a: {tls: off}}}": false,
	} {
		if bySchema, byKelp := verdicts(t, file); (bySchema == nil) != valid || (byKelp == nil) != valid {
			t.Errorf("%s\nthe schema says %v, and kelp %v; want valid: %v", file, bySchema, byKelp, valid)
		}
	}
}

var yamlBlock = regexp.MustCompile("(?s)```yaml\n(.*?)```")

func TestConfigExamplesAreValid(t *testing.T) {
	for _, page := range []string{"configuration.md", "networking.md"} {
		blocks := yamlBlock.FindAllStringSubmatch(string(read(t, docsDir, page)), -1)
		if len(blocks) == 0 {
			t.Errorf("%s has no example", page)
		}
		for _, block := range blocks {
			file := strings.Replace(block[1], header, "", 1)
			if page == "networking.md" && !strings.HasPrefix(file, "network:") {
				continue // Part of a Kubernetes object.
			}
			if bySchema, byKelp := verdicts(t, header+file); bySchema != nil || byKelp != nil {
				t.Errorf("%s:\n%s\nthe schema says %v, and kelp %v", page, file, bySchema, byKelp)
			}
		}
	}
}

func TestManPagesAndCompletions(t *testing.T) {
	t.Setenv("KELP_CLUSTER", "the-builders-own")
	dir := t.TempDir()
	check(t, writeShare(dir, "v1", time.Unix(0, 0).UTC()))
	for name, want := range map[string]string{
		"man/man1/kelp.1":                     "kelp-up(1)",
		"man/man1/kelp-image-load.1":          `"Jan 1970" "kelp v1"`,
		"man/man1/kelp-up.1":                  ".TP\n" + `\fB\-\-config\fP \fIfile\fP` + "\n",
		"man/man1/kelp-down.1":                "(default kelp)\n",
		"bash-completion/completions/kelp":    "__start_kelp",
		"zsh/site-functions/_kelp":            "#compdef kelp",
		"fish/vendor_completions.d/kelp.fish": "complete -c kelp",
	} {
		if got := string(read(t, dir, name)); !strings.Contains(got, want) || strings.Contains(got, "the-builders-own") {
			t.Errorf("%s: want %q and nothing of the environment:\n%s", name, want, got)
		}
	}
}
