package upstream

import "testing"

const (
	gVisor = "gvisor.dev/gvisor/"
	boot   = gVisor + "runsc/boot"

	kelpsGVisor     = kelpsRuntime + "gvisor/"
	kelpsGVisorShim = "gvisor/kelp-shim-gvisor/"
)

func TestGVisorsSharedMounts(t *testing.T) {
	r := relies(t, kelpsGVisor+"shares.go", "mounts whose source is that of a hint of the type tmpfs share one file system, which the first makes with its own type")
	r.in(boot, "MountPrefix").has(`"dev.gvisor.spec.mount."`)
	r.in(boot, "MountHint.setField").has(`case "source":`, `case "type":`, `case "share":`, `case "options":`)
	r.in(boot, "MountHint.ShouldShareMount").has("m.Mount.Type == tmpfs.Name &&", "m.Share == pod")
	r.in(boot, "PodMountHints.FindMount").has("m.Mount.Source == mountSrc")
	r.in(boot, "containerMounter.getSharedMount").has("c.sharedMounts[mount.hint.Mount.Source]", "c.mountSharedMaster(")
	r.in(boot, "containerMounter.mountSharedMaster").has("mntInfo.mount.Options = mntInfo.hint.Mount.Options", "getMountNameAndOptions(spec, conf, mntInfo,")
	r.in(boot, "getMountNameAndOptions").has("fsName := m.mount.Type")

	r = relies(t, kelpsGVisor+"shares.go", "gVisor's shim leaves the hints alone if the name of the pod's log folder has two parts")
	r.in(gVisor+"pkg/shim/v1/utils", "podUID").lists(`case (\d+):`, "1", "3")
	r.in(gVisor+"pkg/shim/v1/utils", "UpdateVolumeAnnotations").has("uid, err := podUID(s) if err != nil { return false, nil }")

	r = relies(t, kelpsGVisor+"holder.go", "runsc decides which mounts get a gofer from the spec that it is created with, and mounts those that the gofer reads at the start")
	r.in(gVisor+"runsc/container", "Container.initGoferConfs").has("mountHints.FindMount(c.Spec.Mounts[i].Source)")
	r.in(gVisor+"runsc/container", "Container.startImpl").has("c.createGoferProcess(", "specutils.ReadMounts(mountsFile)", "c.Spec.Mounts = cleanMounts")
	r.in(gVisor+"runsc/container", "Container.createGoferProcess").has("specutils.OpenSpec(c.BundleDir)")
	r.in(gVisor+"runsc/cmd", "Gofer.Execute").has("specutils.ReadSpecFromFile(", "g.writeMounts(")

	r = relies(t, kelpsGVisor+"holder.go", "gVisor's shim has runsc keep its containers in this folder")
	r.in(gVisor+"pkg/shim/v1/proc", "RunscRoot").has(`"/run/containerd/runsc"`)

	const gofer = gVisor + "pkg/sentry/fsimpl/gofer"
	r = relies(t, kelpsGVisor+"refresh.go", "a mount can be told to cache no file that is not in use, and a folder remembers 1000 names that it lacks")
	r.in(gofer, "moptDcache").has(`"dcache"`)
	r.in(gofer, "SupportedMountOptions").has("moptDcache")
	r.in(gofer, "maxCachedNegativeChildren").has("= 1000 ")
}

func TestHowRunscReadsASpec(t *testing.T) {
	r := relies(t, kelpsGVisor+"fit.go", "any mount at /tmp keeps gVisor's own away, and one of an unknown type is skipped")
	r.in(boot, "containerMounter.mountTmp").has(`if m.Destination == "/tmp" {`, "return nil")
	r.in(boot, "getMountNameAndOptions").has(`"ignoring unknown filesystem type`, `return "", nil, nil`)

	r = relies(t, kelpsGVisor+"fit.go", "containers share a PID namespace if they give it the same path")
	r.in(boot, "Loader.startSubcontainer").has("ns.Path == p.pidnsPath", "ep.pidnsPath = ns.Path")

	r = relies(t, kelpsGVisor+"fit.go", "runsc ignores a seccomp rule's errno, and takes the action that traces")
	r.in(gVisor+"runsc/specutils/seccomp", "convertAction").has("case specs.ActErrno: return errnoAction, nil", "case specs.ActTrace: return traceAction, nil")
}

func TestWhatASandboxAnswers(t *testing.T) {
	r := relies(t, kelpsRuntime+"monitor/sandbox.go", "a sandbox's control socket has this name, in runsc's folder")
	r.in(gVisor+"runsc/sandbox", "controlSocketName").has(`"runsc-%s.sock"`)
	r.in(gVisor+"runsc/sandbox", "createControlSocket").has("[]string{rootDir,")

	r = relies(t, kelpsRuntime+"monitor/sandbox.go", "a sandbox takes these calls and answers with these fields; a field that is missing would read as 0")
	r.in(boot, "ContMgrEvent").has(`"containerManager.Event"`)
	r.in(boot, "EventOut").has(`json:"event"`, `json:"containerUsage"`)
	r.in(boot, "Event").has(`json:"data"`)
	r.in(boot, "Stats").has(`json:"memory"`, `json:"pids"`)
	r.in(boot, "Memory").has(`json:"usage`)
	r.in(boot, "MemoryEntry").has(`json:"usage`)
	r.in(boot, "Pids").has(`json:"current`)
	r.in(gVisor+"pkg/urpc", "clientCall").has(`json:"method"`, `json:"arg"`)
	r.in(gVisor+"pkg/urpc", "callResult").has(`json:"success"`, `json:"err"`, `json:"result"`)
	r.in(boot, "ContMgrSignal").has(`"containerManager.Signal"`)
	r.in(boot, "SignalArgs").has("CID string", "Signo int32", "Mode SignalDeliveryMode")
	r.in(boot, "UsageCollect").has(`"Usage.Collect"`)
	r.in(gVisor+"pkg/sentry/control", "MemoryUsageOpts").has(`json:"Full"`)
	r.in(gVisor+"pkg/sentry/control", "MemoryUsage").has(`json:"PageCache"`, `json:"Mapped"`)

	r = relies(t, kelpsGVisor+"limits.go", "a sandbox with no cgroup has as many cores as it starts on")
	r.in(boot, "New").has("args.NumCPU = runtime.NumCPU()")

	r = relies(t, kelpsGVisorShim+"oom.go", "a container whose sandbox died has the exit status 128")
	r.in(gVisor+"pkg/shim/v1/proc", "internalErrorCode").has("= 128 ")
}
