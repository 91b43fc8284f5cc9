package singleid

import (
	"context"
	"errors"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"
)

// serve answers one process that runc started, and all that descend from it.
func (c *Container) serve(ctx context.Context, l listener) {
	defer l.Close()
	var moves sync.WaitGroup
	defer moves.Wait()
	l.preferSameCPU()
	// Until its execve the process is runc, which must see the real IDs.
	for isRunc := true; ; {
		call, err := l.next()
		if err != nil {
			if !errors.Is(err, io.EOF) {
				log.G(ctx).WithError(err).Error("read a container's system calls")
			}
			return
		}
		a := proceed
		switch number := nativeNumber(call); {
		case number == unix.SYS_SETNS:
			a = c.setns(l, call)
		case number == unix.SYS_EXECVE || number == unix.SYS_EXECVEAT:
			isRunc = false
			if who, err := c.table.get(int(call.thread)); err != nil {
				a = outcome(err)
			} else if who.leavesRoot() && c.namespaces.place(int(call.thread)) == inNode {
				m := c.moveOf(ctx, int(call.thread), who)
				moves.Go(func() {
					<-m.decided
					_ = l.reply(call.id, m.verdict)
				})
				continue
			}
		case !isRunc && c.namespaces.place(int(call.thread)) != elsewhere:
			a = c.emulate(l, call, number)
		}
		_ = l.reply(call.id, a) // A signal may have taken the call back.
	}
}

// emulate answers a call about IDs.
func (c *Container) emulate(l listener, call call, number int) answer {
	who, err := c.table.get(int(call.thread))
	if err != nil {
		return outcome(err)
	}
	a, b, third := uint32(call.args[0]), uint32(call.args[1]), uint32(call.args[2])
	switch number {
	case unix.SYS_GETUID:
		return result(int64(who.uids.real))
	case unix.SYS_GETEUID:
		return result(int64(who.uids.effective))
	case unix.SYS_GETGID:
		return result(int64(who.gids.real))
	case unix.SYS_GETEGID:
		return result(int64(who.gids.effective))
	case unix.SYS_GETRESUID:
		return getRESID(l, call, who.uids)
	case unix.SYS_GETRESGID:
		return getRESID(l, call, who.gids)
	case unix.SYS_GETGROUPS:
		return getGroups(l, call, who)
	case unix.SYS_SETGROUPS:
		return c.setGroups(l, call, who)
	case unix.SYS_SETUID:
		return c.setUIDs(l, call, who, setID(a))
	case unix.SYS_SETREUID:
		return c.setUIDs(l, call, who, setREID(a, b))
	case unix.SYS_SETRESUID:
		return c.setUIDs(l, call, who, setRESID(a, b, third))
	case unix.SYS_SETFSUID:
		return c.setUIDs(l, call, who, setFSID(a))
	case unix.SYS_SETGID:
		return c.setGIDs(l, call, who, setID(a))
	case unix.SYS_SETREGID:
		return c.setGIDs(l, call, who, setREID(a, b))
	case unix.SYS_SETRESGID:
		return c.setGIDs(l, call, who, setRESID(a, b, third))
	case unix.SYS_SETFSGID:
		return c.setGIDs(l, call, who, setFSID(a))
	case unix.SYS_CAPSET:
		// After a setuid with PR_SET_KEEPCAPS, this takes capabilities up again.
		if !who.capable {
			who.capable = true
			c.become(l, call, who, 0)
		}
	}
	return proceed
}

func getRESID(l listener, call call, have ids) answer {
	for i, id := range []uint32{have.real, have.effective, have.saved} {
		if err := l.write(call, call.args[i], pack(id)); err != nil {
			return outcome(err)
		}
	}
	return result(0)
}

func getGroups(l listener, call call, who creds) answer {
	room, count := int32(call.args[0]), int32(len(who.groups)/4)
	if room != 0 && room < count {
		return outcome(unix.EINVAL)
	}
	if room != 0 {
		if err := l.write(call, call.args[1], []byte(who.groups)); err != nil {
			return outcome(err)
		}
	}
	return result(int64(count))
}

func (c *Container) setGroups(l listener, call call, who creds) answer {
	count := uint32(call.args[0])
	if !privileged(call, who, unix.CAP_SETGID) {
		return outcome(unix.EPERM)
	} else if count > maxGroups {
		return outcome(unix.EINVAL)
	}
	data := make([]byte, 4*count)
	if err := l.read(call, call.args[1], data); err != nil {
		return outcome(err)
	}
	who.groups = packGroups(unpack(data))
	return c.become(l, call, who, 0)
}

func (c *Container) setUIDs(l listener, call call, who creds, set setter) answer {
	uids, value := set(who.uids, privileged(call, who, unix.CAP_SETUID))
	return c.become(l, call, who.withUIDs(uids), value)
}

func (c *Container) setGIDs(l listener, call call, who creds, set setter) answer {
	var value int64
	who.gids, value = set(who.gids, privileged(call, who, unix.CAP_SETGID))
	return c.become(l, call, who, value)
}

// become gives the caller a new identity, and answers with value.
func (c *Container) become(l listener, call call, who creds, value int64) answer {
	if !l.waits(call) {
		return outcome(unix.ESRCH)
	}
	if err := c.table.set(int(call.thread), who); err != nil {
		return outcome(err)
	}
	return result(value)
}

func privileged(call call, who creds, capability int) bool {
	return who.capable && statusField(int(call.thread), "CapEff", 16)&(1<<capability) != 0
}

// statusField returns a number from /proc/PID/status, or 0 if the process has ended.
func statusField(pid int, name string, base int) uint64 {
	text, _ := os.ReadFile(procPath(pid, "status"))
	_, rest, _ := strings.Cut(string(text), "\n"+name+":\t")
	field, _, _ := strings.Cut(rest, "\n")
	n, _ := strconv.ParseUint(field, base, 64)
	return n
}
