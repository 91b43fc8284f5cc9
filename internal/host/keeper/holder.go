package keeper

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"syscall"

	"kelp/internal/host/state"
)

// holder is the content of a node's lock: who took it last.
type holder struct {
	Host string `json:"host"`
	PID  int    `json:"pid"`
}

// recordHolder is best effort: the lock holds without it.
func recordHolder(lock *os.File, pid int) {
	host, _ := os.Hostname()
	data, _ := json.Marshal(holder{host, pid})
	if lock.Truncate(0) == nil {
		_, _ = lock.WriteAt(data, 0)
	}
}

// ClaimLock notes in a lock just taken that this host holds it.
func ClaimLock(lock *os.File) { recordHolder(lock, 0) }

func readHolder(node state.Node) holder {
	var h holder
	data, _ := os.ReadFile(node.Lock())
	_ = json.Unmarshal(data, &h)
	return h
}

// OtherHost names the host that last took the node's lock, if it is not this one.
func OtherHost(node state.Node) string {
	if host := node.UnseenHolder(); host != "" {
		return host
	}
	own, _ := os.Hostname()
	if host := readHolder(node).Host; host != own {
		return host
	}
	return ""
}

// Kill ends a keeper that does not answer. The node dies with it.
func Kill(node state.Node) error {
	pid := readHolder(node).PID
	if pid <= 0 {
		return errors.New("its lock names no keeper")
	}
	// This pins the process, so the check below is about the one that is signalled.
	process, err := os.FindProcess(pid)
	if err != nil {
		return err
	}
	defer func() { _ = process.Release() }()
	lock, err1 := os.Stat(node.Lock())
	held, err2 := os.Stat(fmt.Sprintf("/proc/%d/fd/%d", pid, fdLock))
	if err1 != nil || err2 != nil || !os.SameFile(lock, held) {
		return fmt.Errorf("process %d is not its keeper", pid)
	}
	// Init ends with the keeper only if it can still run.
	for _, init := range childPIDs(pid) {
		_ = syscall.Kill(init, syscall.SIGKILL)
	}
	return process.Kill()
}
