package singleid

import (
	"context"

	"golang.org/x/sys/unix"

	"kelp/internal/node/runtime/fakeowner"
	"kelp/internal/node/runtime/intercept"
	"kelp/internal/node/runtime/tracer"
)

// proceed leaves a call to the kernel.
var proceed intercept.Answer

func (c *Container) answer(ctx context.Context, call intercept.Call) intercept.Answer {
	switch {
	case call.Number == unix.SYS_SETNS:
		return c.setns(call)
	case call.Number == unix.SYS_EXECVE || call.Number == unix.SYS_EXECVEAT:
		if who, err := c.table.get(call.Thread); err != nil {
			return intercept.Outcome(err)
		} else if who.leavesRoot() && c.namespaces.place(call.Thread) == inNode {
			m := c.moveOf(ctx, call.Thread, who)
			return intercept.Later(func() intercept.Answer {
				<-m.decided
				return m.verdict
			})
		}
	// runc must see the real IDs.
	case !call.ByRuntime && c.namespaces.place(call.Thread) != elsewhere:
		return c.emulate(call)
	}
	return proceed
}

// emulate answers a call about IDs.
func (c *Container) emulate(call intercept.Call) intercept.Answer {
	who, err := c.table.get(call.Thread)
	if err != nil {
		return intercept.Outcome(err)
	}
	a, b, third := uint32(call.Args[0]), uint32(call.Args[1]), uint32(call.Args[2])
	switch call.Number {
	case unix.SYS_GETUID:
		return intercept.Result(int64(who.uids.real))
	case unix.SYS_GETEUID:
		return intercept.Result(int64(who.uids.effective))
	case unix.SYS_GETGID:
		return intercept.Result(int64(who.gids.real))
	case unix.SYS_GETEGID:
		return intercept.Result(int64(who.gids.effective))
	case unix.SYS_GETRESUID:
		return getRESID(call, who.uids)
	case unix.SYS_GETRESGID:
		return getRESID(call, who.gids)
	case unix.SYS_GETGROUPS:
		return getGroups(call, who)
	case unix.SYS_SETGROUPS:
		return c.setGroups(call, who)
	case unix.SYS_SETUID:
		return c.setUIDs(call, who, setID(a))
	case unix.SYS_SETREUID:
		return c.setUIDs(call, who, setREID(a, b))
	case unix.SYS_SETRESUID:
		return c.setUIDs(call, who, setRESID(a, b, third))
	case unix.SYS_SETFSUID:
		return c.setUIDs(call, who, setFSID(a))
	case unix.SYS_SETGID:
		return c.setGIDs(call, who, setID(a))
	case unix.SYS_SETREGID:
		return c.setGIDs(call, who, setREID(a, b))
	case unix.SYS_SETRESGID:
		return c.setGIDs(call, who, setRESID(a, b, third))
	case unix.SYS_SETFSGID:
		return c.setGIDs(call, who, setFSID(a))
	case unix.SYS_CAPSET:
		// After a setuid with PR_SET_KEEPCAPS, this takes capabilities up again.
		if !who.capable {
			who.capable = true
			c.become(call, who, 0)
		}
	}
	return proceed
}

func getRESID(call intercept.Call, have ids) intercept.Answer {
	for i, id := range []uint32{have.real, have.effective, have.saved} {
		if err := call.Write(call.Args[i], pack(id)); err != nil {
			return intercept.Outcome(err)
		}
	}
	return intercept.Result(0)
}

func getGroups(call intercept.Call, who creds) intercept.Answer {
	room, count := int32(call.Args[0]), int32(len(who.groups)/4)
	if room != 0 && room < count {
		return intercept.Outcome(unix.EINVAL)
	}
	if room != 0 {
		if err := call.Write(call.Args[1], []byte(who.groups)); err != nil {
			return intercept.Outcome(err)
		}
	}
	return intercept.Result(int64(count))
}

func (c *Container) setGroups(call intercept.Call, who creds) intercept.Answer {
	count := uint32(call.Args[0])
	if !privileged(call, who, unix.CAP_SETGID) {
		return intercept.Outcome(unix.EPERM)
	} else if count > maxGroups {
		return intercept.Outcome(unix.EINVAL)
	}
	data := make([]byte, 4*count)
	if err := call.Read(call.Args[1], data); err != nil {
		return intercept.Outcome(err)
	}
	who.groups = packGroups(unpack(data))
	return c.become(call, who, 0)
}

func (c *Container) setUIDs(call intercept.Call, who creds, set setter) intercept.Answer {
	uids, value := set(who.uids, privileged(call, who, unix.CAP_SETUID))
	return c.become(call, who.withUIDs(uids), value)
}

func (c *Container) setGIDs(call intercept.Call, who creds, set setter) intercept.Answer {
	var value int64
	who.gids, value = set(who.gids, privileged(call, who, unix.CAP_SETGID))
	return c.become(call, who, value)
}

// become gives the caller a new identity, and answers with value.
func (c *Container) become(call intercept.Call, who creds, value int64) intercept.Answer {
	if !call.Waits() {
		return intercept.Outcome(unix.ESRCH)
	}
	before, err := c.table.get(call.Thread)
	if err == nil {
		err = c.table.set(call.Thread, who)
	}
	if err != nil {
		return intercept.Outcome(err)
	}
	return intercept.Result(value).OrUndo(func() { _ = c.table.set(call.Thread, before) })
}

func privileged(call intercept.Call, who creds, capability int) bool {
	return who.capable && tracer.Status(call.Thread, "CapEff", 16)&(1<<capability) != 0
}

// Caller says who a process believes it is, unless it is in a user namespace of its own making.
func (c *Container) Caller(call intercept.Call) (fakeowner.Caller, bool) {
	who, err := c.table.get(call.Thread)
	place := c.namespaces.place(call.Thread)
	return fakeowner.Caller{
		UID: who.uids.fs, GID: who.gids.fs, Groups: unpack([]byte(who.groups)), MayChown: who.capable, Shifted: place == moved,
	}, err == nil && place != elsewhere
}
