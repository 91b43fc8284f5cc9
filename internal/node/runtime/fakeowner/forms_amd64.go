package fakeowner

import "golang.org/x/sys/unix"

// olderForms take no folder's descriptor.
var olderForms = []form{
	{"stat", unix.SYS_STAT, stat, none, 0, none, 1, false},
	{"lstat", unix.SYS_LSTAT, stat, none, 0, none, 1, true},
	{"chown", unix.SYS_CHOWN, chown, none, 0, none, 1, false},
	{"lchown", unix.SYS_LCHOWN, chown, none, 0, none, 1, true},
	{"open", unix.SYS_OPEN, open, none, 0, 1, none, false},
	{"creat", unix.SYS_CREAT, open, none, 0, none, none, false},
	{"mkdir", unix.SYS_MKDIR, create, none, 0, none, none, false},
	{"mknod", unix.SYS_MKNOD, create, none, 0, none, none, false},
	{"symlink", unix.SYS_SYMLINK, create, none, 1, none, none, false},
	{name: "rename", number: unix.SYS_RENAME, action: rename},
}
