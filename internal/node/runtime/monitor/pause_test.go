package monitor

import (
	"io"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
)

// readers starts processes that end by themselves once finish is called, unless
// they are stopped. finish reports how many are.
func readers(t *testing.T, count int) (pids []int, finish func() (stopped int)) {
	var inputs []io.Closer
	for range count {
		cmd := exec.Command("cat")
		input, err := cmd.StdinPipe()
		if err == nil {
			err = cmd.Start()
		}
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
		pids, inputs = append(pids, cmd.Process.Pid), append(inputs, input)
	}
	return pids, func() (stopped int) {
		for i, pid := range pids {
			inputs[i].Close()
			var status syscall.WaitStatus
			if _, err := syscall.Wait4(pid, &status, syscall.WUNTRACED, nil); err != nil {
				t.Fatal(err)
			} else if status.Stopped() {
				stopped++
			}
		}
		return stopped
	}
}

func stillRunning(pids []int) lister {
	return func(signalled map[int]bool) []int {
		return slices.DeleteFunc(slices.Clone(pids), func(pid int) bool { return !runs(pid, signalled[pid]) })
	}
}

func TestTheGuardHearsOfEachStoppedProcessOnce(t *testing.T) {
	pids, finish := readers(t, 3)
	var guard strings.Builder
	known, err := stopAll(t.Context(), stillRunning(pids), &guard)
	if stopped := finish(); err != nil || stopped != 3 || len(known) != 3 || len(strings.Fields(guard.String())) != 3 {
		t.Errorf("%d stopped, %v known, the guard heard %q: %v", stopped, known, &guard, err)
	}
}

// Nothing would let them go on.
func TestNothingIsStoppedOnceTheGuardIsGone(t *testing.T) {
	pids, finish := readers(t, 3)
	gone, guard := io.Pipe()
	gone.Close()
	_, err := stopAll(t.Context(), stillRunning(pids), guard)
	if stopped := finish(); err == nil || stopped > 0 {
		t.Errorf("%d stopped: %v", stopped, err)
	}
}
