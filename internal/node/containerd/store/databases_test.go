package store

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	bolt "go.etcd.io/bbolt"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestADatabaseIsDamagedWhereverItIsCutOrBlanked(t *testing.T) {
	file := filepath.Join(t.TempDir(), "meta.db")
	db, err := bolt.Open(file, 0o600, &bolt.Options{NoFreelistSync: true, NoSync: true})
	check(t, err)
	check(t, db.Update(func(tx *bolt.Tx) error {
		b, err := tx.CreateBucket([]byte("v1"))
		for i := 0; err == nil && i < 200; i++ {
			err = b.Put(fmt.Append(nil, i), make([]byte, 500))
		}
		return err
	}))
	var used int
	check(t, db.View(func(tx *bolt.Tx) error { used = int(tx.Size()); return nil }))
	check(t, db.Close())
	whole, err := os.ReadFile(file)
	check(t, err)

	judge := func(what string, data []byte, damaged bool) {
		t.Helper()
		check(t, os.WriteFile(file, data, 0o600))
		if cause, err := damageOf(file); err != nil || (cause != "") != damaged {
			t.Errorf("%s: got %q, %v", what, cause, err)
		}
	}
	judge("whole", whole, false)
	judge("without its spare room", whole[:used], false)
	judge("zeros", make([]byte, len(whole)), true)
	for size := 0; size < used; size += 3000 {
		judge(fmt.Sprint("cut at ", size), whole[:size], true)
	}
	// The first four pages are the two headers, and two that are free by now.
	for page := os.Getpagesize(); used > 4*page; used -= page {
		blanked := bytes.Clone(whole)
		clear(blanked[used-page : used])
		judge(fmt.Sprint("a blank page before ", used), blanked, true)
	}
}

func TestAFingerprintSeesNamesAndSizes(t *testing.T) {
	dir := t.TempDir()
	file := filepath.Join(dir, "a", "file")
	seen := map[string]string{}
	for _, step := range []struct {
		name string
		do   func() error
	}{
		{"a folder", func() error { return os.Mkdir(filepath.Dir(file), 0o700) }},
		{"a file", func() error { return os.WriteFile(file, []byte("data"), 0o600) }},
		{"cut short", func() error { return os.Truncate(file, 2) }},
		{"empty", func() error { return os.Truncate(file, 0) }},
		{"renamed", func() error { return os.Rename(file, file+"2") }},
		{"a link", func() error { return os.Symlink("/absent", file) }},
	} {
		check(t, step.do())
		tree, err := readTree(dir)
		check(t, err)
		check(t, tree.sync())
		if same, ok := seen[tree.fingerprint]; ok {
			t.Errorf("%s looks like %s", step.name, same)
		}
		seen[tree.fingerprint] = step.name
	}
}
