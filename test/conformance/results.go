package main

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"kelp/internal/sys/atomicfile"
)

type state string

const (
	passed state = "passed"
	failed state = "failed"
	// skipped is a test that began, and found that it does not apply.
	skipped state = "skipped"
)

// result is the latest verdict on a test.
type result struct {
	Name    string
	State   state
	Reason  string `json:",omitempty"`
	Seconds float64
	// Kelp is the version that was tested, and Build the ID of its file.
	Kelp, Build string
	// Failures counts the runs that failed, so that a later pass hides none.
	Failures int
}

// outcome is one run of a test.
type outcome struct {
	result
	log string
}

// after is the result once this run has followed an earlier one, if any.
func (o outcome) after(earlier result) result {
	o.Failures = earlier.Failures
	if o.State == failed {
		o.Failures++
	}
	return o.result
}

// setting is what a result holds for. Suites with a test in common share it.
type setting struct {
	program   program
	ids       idMode
	nodes     int
	isolation isolation
}

// listing is all that a program can run.
type listing struct {
	// Description is the title that Ginkgo puts before a name to match it.
	Description string
	Tests       []test
}

// store is a folder of results. Each test has its own files, so that shards
// can run at once.
type store struct {
	root string
	// build is the ID of the kelp under test. Other builds' results count only with resume.
	build  string
	resume bool
}

// buildID tells builds apart by their content, since all changes to one commit
// have the same version.
func buildID(program string) (string, error) {
	data, err := os.ReadFile(program)
	return fmt.Sprintf("%.6x", sha256.Sum256(data)), err
}

func (s store) dir(where setting) string {
	name := fmt.Sprintf("%s-%s-%d", where.program, where.ids, where.nodes)
	if where.isolation != "" {
		name += "-" + string(where.isolation)
	}
	return filepath.Join(s.root, name)
}

func (s store) listingPath(p program) string { return filepath.Join(s.root, string(p)+".json") }

func (s store) listing(p program) (l listing, err error) {
	err = readJSON(s.listingPath(p), &l)
	return l, err
}

func (s store) saveListing(p program, l listing) error { return writeJSON(s.listingPath(p), l) }

// results returns the results that count, by their tests' names.
func (s store) results(where setting) (map[string]result, error) {
	files, err := os.ReadDir(s.dir(where))
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	results := map[string]result{}
	for _, f := range files {
		if filepath.Ext(f.Name()) != ".json" {
			continue
		}
		var r result
		if err := readJSON(filepath.Join(s.dir(where), f.Name()), &r); err != nil {
			return nil, err
		}
		if s.resume || r.Build == s.build {
			results[r.Name] = r
		}
	}
	return results, nil
}

// pending returns those of the named tests that are to run.
func (s store) pending(where setting, names []string, results map[string]result) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool {
		return where.isolation.rulesOut(name) != "" || (s.resume && results[name].State == passed)
	})
}

// fileName is the name, without an ending, of a test's result and log.
func fileName(test string) string { return fmt.Sprintf("%.6x", sha256.Sum256([]byte(test))) }

// save records a result. The log is kept until the test next fails.
func (s store) save(where setting, r result, log string) error {
	r.Build = s.build
	err := writeJSON(filepath.Join(s.dir(where), fileName(r.Name)+".json"), r)
	if err != nil || r.State != failed {
		return err
	}
	return s.saveLog(where, fileName(r.Name), log)
}

func (s store) saveLog(where setting, name, log string) error {
	return write(filepath.Join(s.dir(where), name+".log"), []byte(log))
}

func readJSON(path string, v any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(data, v); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

func writeJSON(path string, v any) error {
	data, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return write(path, append(data, '\n'))
}

func write(path string, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return atomicfile.Write(path, data, 0o644)
}
