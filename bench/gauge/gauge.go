// Package gauge is what the benchmarks share: reading what processes on test
// hosts use, and stating samples.
package gauge

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"kelp/test/testhost"
)

// Processes are folders in /proc. One whose process has ended counts for nothing.
type Processes []string

// Of finds the user's processes. With words, it finds those that have one of
// them in their arguments.
func Of(user *testhost.User, words ...string) (found Processes, _ error) {
	all, err := user.Processes()
	for _, p := range all {
		if len(words) == 0 || slices.ContainsFunc(words, func(w string) bool { return strings.Contains(strings.Join(p.Args, " "), w) }) {
			found = append(found, user.Host.ProcDir(p.PID))
		}
	}
	return found, err
}

// CPUTime is how long the processes' threads have run, in the kernel too.
func (p Processes) CPUTime() (total time.Duration) {
	for _, dir := range p {
		threads, _ := filepath.Glob(dir + "/task/*/schedstat")
		for _, path := range threads {
			var ran time.Duration
			if text, err := os.ReadFile(path); err == nil {
				_, _ = fmt.Sscan(string(text), &ran)
			}
			total += ran
		}
	}
	return total
}

// CPUTimeWithChildren is coarser than CPUTime, but includes the programs that the
// processes have started and waited for.
func (p Processes) CPUTimeWithChildren() (total time.Duration) {
	const tick = 10 * time.Millisecond
	for _, dir := range p {
		text, _ := os.ReadFile(dir + "/stat")
		if fields := strings.Fields(string(text[bytes.LastIndexByte(text, ')')+1:])); len(fields) >= 15 {
			for _, field := range fields[11:15] {
				ticks, _ := strconv.Atoi(field)
				total += time.Duration(ticks) * tick
			}
		}
	}
	return total
}

// Megabytes sums a field of smaps_rollup, such as Pss or Pss_Anon.
func (p Processes) Megabytes(field string) (total float64) {
	for _, dir := range p {
		text, _ := os.ReadFile(dir + "/smaps_rollup")
		if _, rest, ok := strings.Cut(string(text), "\n"+field+":"); ok {
			var kibibytes float64
			_, _ = fmt.Sscan(rest, &kibibytes)
			total += kibibytes * 1024 / 1e6
		}
	}
	return total
}

// Median needs at least one sample.
func Median[T ~int64 | ~float64](samples []T) T {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[len(sorted)/2] + sorted[(len(sorted)-1)/2]) / 2
}

// Spread states the median, with the least and the most.
func Spread(samples []float64) string {
	return fmt.Sprintf("%s (%s–%s)", Number(Median(samples)), Number(slices.Min(samples)), Number(slices.Max(samples)))
}

// Number has a decimal only below 100.
func Number(x float64) string {
	if math.Round(x) >= 100 {
		return fmt.Sprintf("%.0f", x)
	}
	return fmt.Sprintf("%.1f", x)
}
