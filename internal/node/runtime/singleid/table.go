package singleid

import (
	"sync"

	"golang.org/x/sys/unix"
)

// A container's processes may take on maxCreds different identities, each with
// up to maxGroups groups. Past that, the call fails.
const (
	maxCreds  = 4096
	maxGroups = 1024
)

// table remembers who each process of a container is.
//
// An identity must pass to children, and forks are not seen here. So a process
// carries the number of its own in RLIMIT_LOCKS, which the kernel hands down
// and has not enforced since Linux 2.4.
type table struct {
	mu      sync.Mutex
	list    []creds
	numbers map[creds]uint64
}

func newTable(first creds) *table {
	return &table{list: []creds{first}, numbers: map[creds]uint64{first: 0}}
}

// ceiling is the soft limit that stands for the first identity. So does any
// that stands for none.
func ceiling(limit unix.Rlimit) uint64 { return min(limit.Max, 1<<40) }

func (t *table) get(pid int) (creds, error) {
	var limit unix.Rlimit
	err := unix.Prlimit(pid, unix.RLIMIT_LOCKS, nil, &limit)
	t.mu.Lock()
	defer t.mu.Unlock()
	if top := ceiling(limit); limit.Cur < top && top-limit.Cur < uint64(len(t.list)) {
		return t.list[top-limit.Cur], err
	}
	return t.list[0], err
}

func (t *table) set(pid int, c creds) error {
	var limit unix.Rlimit
	if err := unix.Prlimit(pid, unix.RLIMIT_LOCKS, nil, &limit); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	number, known := t.numbers[c]
	if !known {
		number = uint64(len(t.list))
	}
	if number >= min(maxCreds, ceiling(limit)) {
		return unix.EAGAIN
	}
	if !known {
		t.list, t.numbers[c] = append(t.list, c), number
	}
	limit.Cur = ceiling(limit) - number
	return unix.Prlimit(pid, unix.RLIMIT_LOCKS, &limit, nil)
}
