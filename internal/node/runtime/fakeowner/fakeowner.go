// Package fakeowner gives files owners on a node that has a single ID, so that a build
// makes the image that it would make anywhere. It answers chown by noting the owner with
// the file, answers stat from that note, and notes who has made each new file. The kernel's
// checks of permissions know nothing of it.
package fakeowner

import (
	"context"
	"os/exec"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"kelp/internal/node/runtime/intercept"
)

// Caller is who a process believes it is.
type Caller struct {
	UID, GID uint32
	Groups   []uint32
	MayChown bool
	// Shifted is set if the kernel shows it every file as its own.
	Shifted bool
}

// Keeper keeps the owners for one container.
type Keeper struct {
	// Who returns false for a process whose IDs are its own affair.
	Who func(intercept.Call) (Caller, bool)

	mu      sync.Mutex
	newborn []newborn
	failure error
}

// Feature answers the container's calls about owners.
func (k *Keeper) Feature() intercept.Feature { return k.feature(allForms) }

// Run runs one of kelp's own programs, which stays root and sets each owner itself.
func Run(ctx context.Context, cmd *exec.Cmd, started func()) error {
	k := &Keeper{Who: func(intercept.Call) (Caller, bool) { return Caller{MayChown: true}, true }}
	return intercept.Run(ctx, cmd, k.feature(slices.DeleteFunc(slices.Clone(allForms), func(f form) bool { return f.action >= create })), started)
}

func (k *Keeper) feature(forms []form) intercept.Feature {
	var feature intercept.Feature
	byNumber := map[int]form{}
	for _, f := range forms {
		feature.Calls, byNumber[f.number] = append(feature.Calls, f.syscall()), f
	}
	feature.Answer = func(call intercept.Call) intercept.Answer {
		if call.ByRuntime {
			return proceed
		}
		k.mu.Lock()
		defer k.mu.Unlock()
		k.settle(call.Thread)
		if who, ok := k.Who(call); ok {
			return k.answer(request{call, byNumber[call.Number]}, who)
		}
		return proceed
	}
	return feature
}

// proceed leaves a call to the kernel, which also has the right error for a path that leads nowhere.
var proceed intercept.Answer

func (k *Keeper) answer(r request, who Caller) intercept.Answer {
	switch r.action {
	case rename:
		return proceed
	case create, open, link:
		k.expect(r, who)
		return proceed
	case setAttribute:
		// A program that copies attributes must not copy an owner.
		if name, _ := r.ReadText(r.Args[1]); name == attribute {
			return intercept.Result(0)
		}
		return proceed
	}
	f, err := r.file()
	if err != nil {
		return proceed
	}
	defer f.close()
	now, ok := f.owner()
	switch {
	case !ok:
		return proceed
	case r.action == chown:
		return intercept.Outcome(changeOwner(f, now, uint32(r.Args[r.data]), uint32(r.Args[r.data+1]), who))
	case r.action == setTimes && f.notedInTime() && now != owner{}:
		return intercept.Outcome(r.setModTime(f))
	case r.action == setTimes, now == owner{} && !who.Shifted:
		return proceed
	case r.action == statx:
		return r.statx(f, now)
	}
	st := f.stat
	if st.Uid, st.Gid = now.uid, now.gid; f.notedInTime() {
		st.Atim = st.Mtim
	}
	return intercept.Outcome(r.Write(r.Args[r.data], bytesOf(&st)))
}

func changeOwner(f file, now owner, uid, gid uint32, who Caller) error {
	const unchanged = ^uint32(0)
	next := now
	if uid != unchanged {
		next.uid = uid
	}
	if gid != unchanged {
		next.gid = gid
	}
	ownGroup := next.gid == now.gid || next.gid == who.GID || slices.Contains(who.Groups, next.gid)
	if !who.MayChown && (uid != unchanged || gid != unchanged) && (now.uid != who.UID || next.uid != now.uid || !ownGroup) {
		return unix.EPERM
	}
	// This drops setuid bits and capabilities as any chown does, and fails where one would.
	if err := unix.Fchownat(f.fd, "", -1, -1, unix.AT_EMPTY_PATH); err != nil || next == now {
		return err
	}
	return f.setOwner(next)
}

func (r request) statx(f file, now owner) intercept.Answer {
	var st unix.Statx_t
	if unix.Statx(f.fd, "", unix.AT_EMPTY_PATH, int(uint32(r.Args[r.data-1])), &st) != nil {
		return proceed
	}
	if st.Uid, st.Gid = now.uid, now.gid; f.notedInTime() {
		st.Atime = st.Mtime
	}
	return intercept.Outcome(r.Write(r.Args[r.data], bytesOf(&st)))
}

// setModTime is utimensat that leaves the access time alone.
func (r request) setModTime(f file) error {
	times := [2]unix.Timespec{1: {Nsec: unix.UTIME_NOW}}
	if r.Args[r.data] != 0 {
		if err := r.Read(r.Args[r.data], bytesOf(&times)); err != nil {
			return err
		}
	}
	times[0] = unix.Timespec{Nsec: unix.UTIME_OMIT}
	return unix.UtimesNanoAt(f.fd, "", times[:], unix.AT_EMPTY_PATH)
}

// bytesOf is the memory of one of the kernel's structures.
func bytesOf[T any](value *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(value)), unsafe.Sizeof(*value))
}
