package shim

import (
	"encoding/binary"
	"path"

	"golang.org/x/sys/unix"

	"kelp/internal/node/runtime/intercept"
	"kelp/internal/sys/cgroup"
)

// cgroupType answers statfs for the container's /sys/fs/cgroup as the node's would.
var cgroupType = intercept.Feature{
	Calls: []intercept.Syscall{{Name: "statfs", Number: unix.SYS_STATFS}},
	Answer: func(call intercept.Call) intercept.Answer {
		var st unix.Statfs_t
		if name, err := call.ReadText(call.Args[0]); err != nil || path.Clean(name) != cgroup.Mount || unix.Statfs(cgroup.Mount, &st) != nil {
			return intercept.Answer{}
		}
		st.Flags |= unix.ST_RDONLY
		answer, err := binary.Append(nil, binary.NativeEndian, st)
		if err == nil {
			err = call.Write(call.Args[1], answer)
		}
		return intercept.Outcome(err)
	},
}
