package shim

import (
	"os"
	"os/exec"
	"testing"
	"testing/synctest"
	"time"
)

func TestAShimStopsOnlyOnceAllItsBundlesAreGone(t *testing.T) {
	process := exec.Command("sleep", "600")
	if err := process.Start(); err != nil {
		t.Fatal(err)
	}
	defer func() { _, _ = process.Process.Kill(), process.Wait() }()
	own, app := t.TempDir(), &container{bundle: t.TempDir()}
	s := &service{containers: map[string]*container{"app": app}}
	var err error
	if app.processes, err = s.tree.Add(process.Process.Pid); err != nil {
		t.Fatal(err)
	}
	defer app.processes.Close()

	synctest.Test(t, func(t *testing.T) {
		stopped := make(chan struct{}, 1)
		go s.stopWhenForgotten(t.Context(), own, func() { stopped <- struct{}{} })
		for _, bundle := range []string{own, app.bundle} {
			time.Sleep(3 * forgottenPeriod)
			if synctest.Wait(); len(stopped) > 0 {
				t.Fatalf("it stopped while %s was there", bundle)
			}
			if err := os.Remove(bundle); err != nil {
				t.Fatal(err)
			}
		}
		time.Sleep(forgottenPeriod)
		if synctest.Wait(); len(stopped) == 0 {
			t.Error("it goes on with no bundle")
		}
	})
}
