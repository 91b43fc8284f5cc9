package priority

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

const (
	period = time.Second
	// writeGap is what the kernel demands between two changes of any session's weight on the machine.
	writeGap = 105 * time.Millisecond
	// busyTicks is the CPU time in a period, in hundredths of a second, from which a session is busy.
	busyTicks = 5
	// niceFactor is by how much each step of the nice value divides a weight.
	niceFactor = 1.25
)

// WeighSessions keeps the pods' busy sessions, all together, at the weight of one, until ctx
// ends. processes lists the PIDs of the pods.
//
// With autogroup, a nice value counts only within a session, and each container and each exec
// is a session that weighs as much as the whole control plane. A session's own weight can be
// lowered, but a new session does not inherit it, and the session may raise it again.
func WeighSessions(ctx context.Context, processes func() []int) {
	var known sessions
	for wait := period; ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait):
		}
		if wait = period; !cpusAreShort() {
			continue
		}
		known = known.next(readSessions(processes()))
		for _, s := range known.toChange(sessionNice) {
			if wait < writeGap {
				break
			}
			// If another program has just used the machine's turn, the next period tries again.
			s.setNice()
			time.Sleep(writeGap)
			wait -= writeGap
		}
	}
}

// cpusAreShort reports whether a thread is waiting for a CPU. Weights do nothing otherwise.
func cpusAreShort() bool {
	text, _ := os.ReadFile("/proc/loadavg")
	var average float64
	var runnable int
	_, _ = fmt.Sscanf(string(text), "%f %f %f %d/", &average, &average, &average, &runnable)
	return runnable > runtime.NumCPU()
}

type session struct {
	pids []int
	// ticks is the CPU time of its processes so far, and used is that of the last period.
	ticks, used int64
	running     bool

	busy bool
	// want is the nice value that it should have. settled is set once it was seen to have 0.
	want    int
	settled bool
}

// sessions are by ID.
type sessions map[int]*session

func readSessions(pids []int) sessions {
	all := sessions{}
	own, _ := unix.Getsid(0)
	for _, pid := range pids {
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
		if len(fields) < 15 {
			continue
		}
		id, _ := strconv.Atoi(string(fields[3]))
		if id == own {
			continue
		} else if all[id] == nil {
			all[id] = &session{}
		}
		s := all[id]
		s.pids, s.running = append(s.pids, pid), s.running || fields[0][0] == 'R'
		// These are the times of the process, and of the children that it has waited for.
		for _, field := range fields[11:15] {
			ticks, _ := strconv.ParseInt(string(field), 10, 64)
			s.ticks += ticks
		}
	}
	return all
}

// next decides, from a new reading, which sessions are busy and what each should weigh.
func (last sessions) next(now sessions) sessions {
	busy := 0
	for id, s := range now {
		before := cmp.Or(last[id], &session{ticks: s.ticks})
		s.used, s.settled = s.ticks-before.ticks, before.settled
		// One of very many gets little time, but is always found waiting for it.
		if s.busy = s.used >= busyTicks || s.running && before.running || before.busy && (s.used > 0 || s.running); s.busy {
			busy++
		}
	}
	for _, s := range now {
		if s.busy {
			s.want, s.settled = min(int(math.Ceil(math.Log(float64(busy))/math.Log(niceFactor))), maxNice), false
		}
	}
	return now
}

// toChange returns the sessions whose weight is wrong, the busiest first. It lets a
// weight be a little too low, so that not every new session changes all others.
func (all sessions) toChange(niceOf func(*session) (int, bool)) (wrong []*session) {
	for _, s := range all {
		if s.settled {
			continue
		}
		nice, ok := niceOf(s)
		if s.settled = ok && !s.busy && nice == 0; ok && (nice < s.want-1 || nice > s.want+2 || s.want == 0 && nice > 0) {
			wrong = append(wrong, s)
		}
	}
	slices.SortFunc(wrong, func(a, b *session) int { return cmp.Compare(b.used, a.used) })
	return wrong
}

func autogroupFile(pid int) string { return fmt.Sprintf("/proc/%d/autogroup", pid) }

func sessionNice(s *session) (nice int, ok bool) {
	for _, pid := range s.pids {
		text, _ := os.ReadFile(autogroupFile(pid))
		var name string
		if _, err := fmt.Sscanf(string(text), "%s nice %d", &name, &nice); err == nil {
			return nice, true
		}
	}
	return 0, false
}

// setNice goes through any of the session's processes that is still there.
func (s *session) setNice() {
	for _, pid := range s.pids {
		if err := os.WriteFile(autogroupFile(pid), []byte(strconv.Itoa(s.want)), 0); err == nil || errors.Is(err, unix.EAGAIN) {
			return
		}
	}
}
