package singleid

import (
	"encoding/binary"
	"slices"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// unchanged is the -1 of the calls that set several IDs.
const unchanged = ^uint32(0)

// ids are a process's user IDs, or its group IDs.
type ids struct{ real, effective, saved, fs uint32 }

func all(id uint32) ids { return ids{id, id, id, id} }

// A setter is one of the calls that change IDs, with its arguments. It follows
// credentials(7), and returns the call's result or a negative error number.
type setter func(old ids, privileged bool) (ids, int64)

func failure(errno unix.Errno) int64 { return -int64(errno) }

func oneOf(id uint32, allowed ...uint32) bool { return id == unchanged || slices.Contains(allowed, id) }

func or(id, old uint32) uint32 {
	if id == unchanged {
		return old
	}
	return id
}

func setID(id uint32) setter {
	return func(old ids, privileged bool) (ids, int64) {
		switch {
		case id == unchanged:
			return old, failure(unix.EINVAL)
		case privileged:
			return all(id), 0
		case oneOf(id, old.real, old.saved):
			return ids{old.real, id, old.saved, id}, 0
		}
		return old, failure(unix.EPERM)
	}
}

func setREID(real, effective uint32) setter {
	return func(old ids, privileged bool) (ids, int64) {
		allowed := oneOf(real, old.real, old.effective) && oneOf(effective, old.real, old.effective, old.saved)
		if !privileged && !allowed {
			return old, failure(unix.EPERM)
		}
		e := or(effective, old.effective)
		next := ids{or(real, old.real), e, old.saved, e}
		if real != unchanged || !oneOf(effective, old.real) {
			next.saved = e
		}
		return next, 0
	}
}

func setRESID(real, effective, saved uint32) setter {
	return func(old ids, privileged bool) (ids, int64) {
		for _, id := range []uint32{real, effective, saved} {
			if !privileged && !oneOf(id, old.real, old.effective, old.saved) {
				return old, failure(unix.EPERM)
			}
		}
		e := or(effective, old.effective)
		return ids{or(real, old.real), e, or(saved, old.saved), e}, 0
	}
}

func setFSID(id uint32) setter {
	return func(old ids, privileged bool) (ids, int64) {
		next := old
		if privileged || oneOf(id, old.real, old.effective, old.saved) {
			next.fs = or(id, old.fs)
		}
		return next, int64(old.fs)
	}
}

// creds is who a process believes it is.
type creds struct {
	uids, gids ids
	// groups holds the supplementary groups, sorted, as getgroups returns them.
	groups string
	// capable is unset where the kernel would have cleared the effective
	// capabilities. The process still has them.
	capable bool
}

func initial(u specs.User) creds {
	return creds{uids: all(u.UID), gids: all(u.GID), groups: packGroups(u.AdditionalGids), capable: u.UID == 0}
}

func (c creds) withUIDs(uids ids) creds {
	if (c.uids.effective == 0) != (uids.effective == 0) {
		c.capable = uids.effective == 0
	}
	c.uids = uids
	return c
}

// leavesRoot reports whether a program that starts with c can never be root.
func (c creds) leavesRoot() bool { return c.uids.real != 0 && c.uids.effective != 0 }

func packGroups(groups []uint32) string { return string(pack(slices.Sorted(slices.Values(groups))...)) }

func pack(list ...uint32) (data []byte) {
	for _, id := range list {
		data = binary.NativeEndian.AppendUint32(data, id)
	}
	return data
}

func unpack(data []byte) (list []uint32) {
	for id := range slices.Chunk(data, 4) {
		list = append(list, binary.NativeEndian.Uint32(id))
	}
	return list
}
