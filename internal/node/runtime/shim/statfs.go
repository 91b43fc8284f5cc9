package shim

import (
	"encoding/binary"
	"path"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"kelp/internal/node/runtime/intercept"
	"kelp/internal/node/runtime/limits"
	"kelp/internal/sys/cgroup"
)

// needsCgroupType reports whether a container whose files cover the mount of cgroup v2
// should be told that the mount is still there. Since Java 25, a JVM reads no limit
// otherwise. A container that may run containers itself keeps its one listener for them.
func needsCgroupType(config *specs.Spec) bool {
	return limits.Of(config).Memory > 0 && len(config.Linux.MaskedPaths) > 0 &&
		(config.Linux.Seccomp == nil || config.Linux.Seccomp.ListenerPath == "") && intercept.Available() == nil
}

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
