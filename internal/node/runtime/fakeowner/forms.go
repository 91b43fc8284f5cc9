package fakeowner

import (
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"kelp/internal/node/runtime/intercept"
)

// An action is what a call does, whichever of its forms it has.
type action int

const (
	stat action = iota
	statx
	chown
	setTimes
	setAttribute
	// From here on, calls matter only for who makes a file.
	create
	// open creates only with O_CREAT, and then follows a link.
	open
	// link names a file, which is new if it had no name.
	link
	rename
)

// none stands for an argument that a form lacks.
const none = -1

// A form says which arguments of a call are the folder's descriptor, the path, the flags,
// and the first of its data. With no path, the descriptor is the file itself.
type form struct {
	name                   string
	number                 int
	action                 action
	dir, path, flags, data int
	noFollow               bool
}

var allForms = append([]form{
	{"newfstatat", unix.SYS_NEWFSTATAT, stat, 0, 1, 3, 2, false},
	{"fstat", unix.SYS_FSTAT, stat, 0, none, none, 1, false},
	{"statx", unix.SYS_STATX, statx, 0, 1, 2, 4, false},
	{"fchownat", unix.SYS_FCHOWNAT, chown, 0, 1, 4, 2, false},
	{"fchown", unix.SYS_FCHOWN, chown, 0, none, none, 1, false},
	{"utimensat", unix.SYS_UTIMENSAT, setTimes, 0, 1, 3, 2, false},
	{name: "setxattr", number: unix.SYS_SETXATTR, action: setAttribute},
	{name: "lsetxattr", number: unix.SYS_LSETXATTR, action: setAttribute},
	{name: "fsetxattr", number: unix.SYS_FSETXATTR, action: setAttribute},
	{name: "removexattr", number: unix.SYS_REMOVEXATTR, action: setAttribute},
	{name: "lremovexattr", number: unix.SYS_LREMOVEXATTR, action: setAttribute},
	{name: "fremovexattr", number: unix.SYS_FREMOVEXATTR, action: setAttribute},
	{"openat", unix.SYS_OPENAT, open, 0, 1, 2, none, false},
	{"openat2", unix.SYS_OPENAT2, open, 0, 1, none, none, false},
	{"mkdirat", unix.SYS_MKDIRAT, create, 0, 1, none, none, false},
	{"mknodat", unix.SYS_MKNODAT, create, 0, 1, none, none, false},
	{"symlinkat", unix.SYS_SYMLINKAT, create, 1, 2, none, none, false},
	{"linkat", unix.SYS_LINKAT, link, 2, 3, none, none, false},
	{name: "renameat", number: unix.SYS_RENAMEAT, action: rename},
	{name: "renameat2", number: unix.SYS_RENAMEAT2, action: rename},
}, olderForms...)

func (f form) syscall() intercept.Syscall {
	call := intercept.Syscall{Name: f.name, Number: f.number}
	if f.action == open && f.flags != none {
		without := specs.LinuxSeccompArg{Index: uint(f.flags), Op: specs.OpMaskedEqual, Value: unix.O_CREAT}
		with := without
		with.ValueTwo = unix.O_CREAT
		call.Only, call.Others = []specs.LinuxSeccompArg{with}, []specs.LinuxSeccompArg{without}
	}
	return call
}
