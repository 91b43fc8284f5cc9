// Package boltfile reads a bbolt database that may be damaged. etcd and
// containerd both keep one, and bbolt itself crashes on most damage.
package boltfile

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime/debug"
	"syscall"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

// Damage completes a sentence about a file, as "is missing" does.
type Damage string

func (d Damage) Error() string { return string(d) }

// leastSize is that of a new database, which has four pages.
const leastSize = 4 * 4096

// View calls read in a transaction of the database in file. It returns a Damage
// if the file, or a page that read visits, is not whole. Any other error says
// nothing about the file's content.
func View(file string, read func(*bbolt.Tx) error) (err error) {
	info, err := os.Stat(file)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return Damage("is missing")
	case err != nil:
		return err
	case info.Size() == 0:
		return Damage("is empty")
	case info.Size() < leastSize:
		return Damage("is cut short")
	}
	// bbolt panics at a page that is not the one it expects.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = damaged(cause)
		}
	}()
	db, err := bbolt.Open(file, 0, &bbolt.Options{ReadOnly: true, Timeout: time.Minute})
	if _, isErrno := errors.AsType[syscall.Errno](err); isErrno || errors.Is(err, bolterrors.ErrTimeout) {
		return fmt.Errorf("open %s: %w", file, err)
	} else if err != nil {
		return damaged(err)
	}
	defer db.Close()
	return db.View(func(tx *bbolt.Tx) error {
		if tx.Size() > info.Size() {
			return Damage("is cut short")
		}
		return read(tx)
	})
}

func damaged(cause any) Damage { return Damage(fmt.Sprintf("is damaged (%v)", cause)) }

// Check is View that visits every bucket.
func Check(file string) error {
	return View(file, func(tx *bbolt.Tx) error {
		return tx.ForEach(func(_ []byte, b *bbolt.Bucket) error { return visit(b) })
	})
}

func visit(b *bbolt.Bucket) error {
	return b.ForEachBucket(func(name []byte) error { return visit(b.Bucket(name)) })
}
