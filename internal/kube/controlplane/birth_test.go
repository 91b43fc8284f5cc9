package controlplane

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestOnlyAnEtcdThatWasNeverReadyIsCleared(t *testing.T) {
	dir := t.TempDir()
	log := filepath.Join(dir, "member/wal/0000000000000000-0000000000000000.wal")
	start := func() (foundLog bool) {
		t.Helper()
		if err := beginBirth(dir); err != nil {
			t.Fatal(err)
		}
		_, missing := os.Stat(log)
		if err := errors.Join(os.MkdirAll(filepath.Dir(log), 0o700), os.WriteFile(log, nil, 0o600)); err != nil {
			t.Fatal(err)
		}
		return missing == nil
	}
	if start(); start() {
		t.Error("the log of a start that was cut short is still there")
	}
	if err := endBirth(dir); err != nil {
		t.Fatal(err)
	}
	for range 2 {
		if !start() {
			t.Fatal("the log of an etcd that has been ready is gone")
		}
	}
}
