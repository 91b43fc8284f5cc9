// Package leaks fails the tests of a long-lived package if a goroutine outlives them.
package leaks

import (
	"fmt"
	"os"
	"testing"
	"time"

	"go.uber.org/goleak"
)

// Main runs the tests, as the last call of a TestMain, and then looks for leaks.
// Say beside each option why those goroutines cannot end.
func Main(m *testing.M, ignore ...goleak.Option) {
	if status := m.Run(); status != 0 {
		os.Exit(status)
	}
	if err := Find(ignore...); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// Find is goleak.Find with more patience. That one waits for half a second, which
// on a busy machine is too short for a goroutine that is ending.
func Find(ignore ...goleak.Option) error {
	for deadline := time.Now().Add(5 * time.Second); ; {
		if err := goleak.Find(ignore...); err == nil || time.Now().After(deadline) {
			return err
		}
	}
}
