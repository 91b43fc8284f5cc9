package main

import (
	"os"
	"path/filepath"
	"testing"
)

func TestDocsShowTheRecordedRun(t *testing.T) {
	const docs = "../../docs"
	files, err := published(filepath.Join(docs, dataFile), docs)
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range files {
		if got, err := os.ReadFile(filepath.Join(docs, name)); err != nil || string(got) != want {
			t.Errorf("docs/%s is not what the samples give (%v); run make bench-docs FROM=docs/%s", name, err, dataFile)
		}
	}
}
