package probe

import (
	"errors"
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"
)

// What an idle cluster takes, with some room: it has about 90 threads and 18
// inotify instances. Each pod adds about 15 threads.
const (
	minProcesses, ampleProcesses = 256, 2048
	minOpenFiles, ampleOpenFiles = 1024, 4096
	neededInotify                = 24
)

// Limits are the quotas of the user's that a cluster draws on.
type Limits struct {
	OpenFiles, Processes uint64
	// Inotify and Keys are trials, since the user's other programs count too.
	Inotify, Keys Trial
}

func probeLimits() Limits {
	var files, processes unix.Rlimit
	_, _ = unix.Getrlimit(unix.RLIMIT_NOFILE, &files), unix.Getrlimit(unix.RLIMIT_NPROC, &processes)
	// kelp raises the soft limit on files, which is only for old programs' sake.
	return Limits{OpenFiles: files.Max, Processes: processes.Cur, Inotify: trial(tryInotify()), Keys: trial(tryKeyring())}
}

func tryInotify() error {
	for free := range neededInotify {
		fd, err := unix.InotifyInit1(unix.IN_CLOEXEC)
		if err != nil {
			return fmt.Errorf("%d inotify instances are free, and a cluster needs %d", free, neededInotify)
		}
		defer unix.Close(fd)
	}
	return nil
}

// tryKeyring makes a keyring as the sandbox does, on a thread that then ends.
func tryKeyring() error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		_, err := unix.KeyctlInt(unix.KEYCTL_JOIN_SESSION_KEYRING, 0, 0, 0, 0)
		result <- err
	}()
	if errors.Is(<-result, unix.EDQUOT) {
		return errors.New("the user's quota of keys is used up, and the node needs a keyring of its own")
	}
	return nil
}

func (l Limits) checks() []Check {
	const raise = "ask the admin for a higher %s limit in /etc/security/limits.conf"
	var checks []Check
	// What a limit above this one costs, the network's notes say.
	if l.OpenFiles < minOpenFiles {
		checks = append(checks, Check{"open files", Failed,
			fmt.Sprintf("a process may open only %d files, and a cluster needs %d", l.OpenFiles, minOpenFiles), fmt.Sprintf(raise, "nofile")})
	}
	if level := levelOf(l.Processes, minProcesses, ampleProcesses); level != OK {
		checks = append(checks, Check{"processes", level,
			fmt.Sprintf("the user may have only %d processes and threads: a cluster needs %d, and about 15 more for each pod", l.Processes, minProcesses),
			"raise it with ulimit -u, or " + fmt.Sprintf(raise, "nproc")})
	}
	if !l.Inotify.OK() {
		checks = append(checks, Check{"inotify", Failed, string(l.Inotify),
			"stop another cluster or a program that watches files, or ask the admin to raise fs.inotify.max_user_instances"})
	}
	if !l.Keys.OK() {
		checks = append(checks, Check{"keys", Failed, string(l.Keys), "stop some containers, or ask the admin to raise kernel.keys.maxkeys"})
	}
	if len(checks) == 0 {
		return []Check{{"limits", OK, "enough open files, processes, inotify instances and keys", ""}}
	}
	return checks
}

func levelOf(have, needed, ample uint64) Level {
	switch {
	case have < needed:
		return Failed
	case have < ample:
		return Warning
	}
	return OK
}
