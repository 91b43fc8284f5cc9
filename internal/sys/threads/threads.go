// Package threads changes what the kernel keeps for each thread, in a whole process.
package threads

import (
	"fmt"
	"os"
	"strconv"
)

// Each calls change once for every thread of a process, until it fails. That includes
// the threads that start meanwhile, since they may inherit the old state.
func Each(pid int, change func(tid int) error) error {
	for done, more := map[int]bool{}, true; more; {
		threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
		if err != nil {
			return err
		}
		more = false
		for _, thread := range threads {
			if tid, _ := strconv.Atoi(thread.Name()); !done[tid] {
				done[tid], more = true, true
				if err := change(tid); err != nil {
					return err
				}
			}
		}
	}
	return nil
}
