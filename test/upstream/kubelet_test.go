package upstream

import "testing"

const (
	kubernetes = "k8s.io/kubernetes/"
	kubeletApp = kubernetes + "cmd/kubelet/app"
	kubelet    = kubernetes + "pkg/kubelet"
	volume     = kubernetes + "pkg/volume"

	kelpsKubelet = "internal/node/kubelet/"
)

func TestTheKubeletTakesKelpsParts(t *testing.T) {
	r := relies(t, kelpsKubelet+"manager.go", "the kubelet sets its OOM score after it has built its container manager, and before any use of that")
	run := r.in(kubeletApp, "run")
	run.has("kubeDeps.OOMAdjuster", ".ApplyOOMScoreAdj(", "RunKubelet(ctx, s, kubeDeps)")
	run.between("kubeDeps.ContainerManager, err = cm.NewContainerManager(", ".ApplyOOMScoreAdj(").lacks("kubeDeps.ContainerManager")

	r = relies(t, kelpsKubelet+"machine.go", "the kubelet starts no cAdvisor if it is given one")
	r.in(kubeletApp, "run").has("if kubeDeps.CAdvisorInterface == nil {", "cadvisor.New(")

	r = relies(t, kelpsKubelet+"partial.go", "the container manager and the kubelet each read CgroupsPerQOS as they are built, and the kubelet then removes the cgroups of pods that are gone")
	r.in(kubeletApp, "run").has("CgroupsPerQOS: s.CgroupsPerQOS", ".ApplyOOMScoreAdj(", "RunKubelet(ctx, s, kubeDeps)")
	r.in(kubelet, "NewMainKubelet").has("cgroupsPerQOS: kubeCfg.CgroupsPerQOS")
	r.in(kubelet, "Kubelet.HandlePodCleanups").has("if kl.cgroupsPerQOS {", ".GetAllPodsFromCgroups(", "kl.cleanupOrphanedPodCgroups(")

	r = relies(t, kelpsKubelet+"resize.go", "a resize reads the pod's limits from the pods' manager")
	r.in(kubelet+"/kuberuntime", "kubeGenericRuntimeManager.doPodResizeAction").has(".NewPodContainerManager()", "pcm.GetPodCgroupConfig(", "pcm.SetPodCgroupConfig(")
}

func TestTheKubeletsScrapeOfContainers(t *testing.T) {
	r := relies(t, kelpsKubelet+"scrape.go", "a scrape asks cAdvisor for the containers, and then takes their OOM kills from a count by name")
	r.in(kubelet, "Kubelet.GetRequestedContainersInfo").has("kl.cadvisor.GetRequestedContainersInfo(")
	r.in(kubelet+"/server", "oomEventsHostAdapter.GetRequestedContainersInfo").has(".GetRequestedContainersInfo(", "OOMEventsForContainer(info.Name)")
	r.in(kubelet+"/oom", "recordOOMKill").has("(containerName string) {", "byContainer[containerName]++")
}

func TestTheStepsOfAPodsSync(t *testing.T) {
	r := relies(t, kelpsKubelet+"isolated.go", "each sync asks whether the pod's cgroup exists, before it makes the pod's folders and its sandbox")
	r.in(kubelet, "Kubelet.SyncPod").has("kl.containerManager.NewPodContainerManager()", "if !pcm.Exists(pod) &&", "kl.makePodDataDirs(pod)", "kl.containerRuntime.SyncPod(")

	r = relies(t, kelpsKubelet+"mountwait.go", "each of the volume manager's loops makes this call once, at the start of a pass, and then sleeps for a time that is in a field")
	const volumes = kubelet + "/volumemanager"
	r.in(kubelet, "NewMainKubelet").has("klet.volumeManager = volumemanager.NewVolumeManager(", "range kubeDeps.Options")
	r.in(kubelet, "Kubelet.SyncPod").has("kl.volumeManager.WaitForAttachAndMount(")
	r.in(volumes, "podAttachAndMountRetryInterval").has("300 * time.Millisecond")
	r.in(volumes, "reconcilerLoopSleepPeriod").has("100 * time.Millisecond")
	r.in(volumes+"/populator", "desiredStateOfWorldPopulator.Run").has("wait.UntilWithContext(ctx, dswp.populatorLoop, dswp.loopSleepDuration)")
	r.in(volumes+"/populator", "desiredStateOfWorldPopulator.populatorLoop").has("dswp.findAndAddNewPods(ctx)", "dswp.findAndRemoveDeletedPods(")
	r.in(volumes+"/populator", "desiredStateOfWorldPopulator.findAndAddNewPods").has("{ for _, pod := range dswp.podManager.GetPods() {")
	r.in(volumes+"/reconciler", "reconciler.Run").has("rc.reconcile(ctx) }, rc.loopSleepDuration,")
	r.in(volumes+"/reconciler", "reconciler.reconcile").lists(`rc\.(readyToUnmount)\(`, "readyToUnmount")
	r.in(volumes+"/reconciler", "reconciler.readyToUnmount").has("{ if !rc.populatorHasAddedPods() {")
}

func TestTheKubeletsSourcesOfPods(t *testing.T) {
	r := relies(t, kelpsKubelet+"podsource.go", "the kubelet makes no sources of pods if it is given them, and has these three")
	r.in(kubelet, "NewMainKubelet").has("if kubeDeps.PodConfig == nil {", "makePodSourceConfig(")
	r.in(kubelet, "makePodSourceConfig").lists(`config\.(New\w+)\(`, "NewPodConfig", "NewSourceFile", "NewSourceURL", "NewSourceApiserver")
	r.in(kubeletApp, "run").has("if kubeDeps.PodStartupLatencyTracker == nil {")

	r = relies(t, kelpsKubelet+"podsource.go", "the kubelet waits only until its cache has its Node, looks once a second, and shows that cache to volume plugins")
	r.in(kubelet, "newNodeHasSyncedFunc").has("nodeLister.Get(string(nodeName))")
	r.in(kubelet+"/config", "WaitForAPIServerSyncPeriod").has("1 * time.Second")
	r.in(kubelet, "kubeletVolumeHost.GetNodeLabels").has("kvh.kubelet.GetNode(")
	r.in(kubelet, "Kubelet.GetNode").has("kl.nodeLister.Get(")
	r.in(kubelet, "kubeletVolumeHost.GetNodeAllocatable").has("kvh.kubelet.getNodeAnyWay(", "node.Status.Allocatable")
}

func TestHowVolumesGetTheirGroup(t *testing.T) {
	r := relies(t, kelpsKubelet+"localvolumes.go", "a local volume takes its group from the mounter's arguments alone, and is a bind with no mounts below it")
	local := r.in(volume+"/local", "localVolumeMounter.SetUpAt")
	local.has(`options := []string{"bind"}`, "volume.NewVolumeOwnership(m, dir, mounterArgs.FsGroup,")
	local.lacks("SecurityContext")

	r = relies(t, kelpsKubelet+"localvolumes.go", "a CSI volume leaves the change of its group to an applicator in the mounter's arguments")
	r.in(volume+"/csi", "csiMountMgr.SetUpAt").has("ownershipChanger = mounterArgs.VolumeOwnershipApplicator", "ownershipChanger.ChangePermissions()")

	r = relies(t, kelpsKubelet+"localvolumes.go", "the kubelet sets a volume up through SetUp, the one method that kelp's mounters replace")
	r.in(volume+"/util/operationexecutor", "operationGenerator.GenerateMountVolumeFunc").lists(`volumeMounter\.(SetUp\w*)\(`, "SetUp")

	r = relies(t, kelpsKubelet+"shares.go", "the volume with a pod's API token has a name that starts with kube-api-access-")
	r.in(kubernetes+"plugin/pkg/admission/serviceaccount", "ServiceAccountVolumeName").has(`"kube-api-access"`)
}

func TestTheKubeletsRecordOfDevices(t *testing.T) {
	const devices = kubelet + "/cm/devicemanager"
	r := relies(t, kelpsKubelet+"devices/reclaim.go", "the device manager reads kubelet_internal_checkpoint, beside its socket, as it starts")
	r.in(devices, "kubeletDeviceManagerCheckpoint").has(`"kubelet_internal_checkpoint"`)
	r.in(devices, "NewManagerImpl").has("pluginapi.KubeletSocket")
	r.in(devices, "newManagerImpl").has("manager.checkpointdir, _ = filepath.Split(server.SocketPath())", "checkpointmanager.NewCheckpointManager(manager.checkpointdir)")
	r.in(devices, "ManagerImpl.Start").has("m.readCheckpoint(")
	r.in(kubelet+"/cm", "containerManagerImpl.Start").has("cm.deviceManager.Start(")

	r = relies(t, kelpsKubelet+"devices/reclaim.go", "the device manager frees nothing before its first list of pods; if it does, the stand-in can go")
	r.in(devices, "ManagerImpl.UpdateAllocatedDevices").has("if !m.sourcesReady.AllReady() { return }")
}

func TestWhatAStopTakesFromTheKubelet(t *testing.T) {
	const runtime = kubelet + "/kuberuntime"
	r := relies(t, kelpsKubelet+"shutdown.go", "the kubelet has connected to the runtime, and has handed the connection to nothing, when it sets its OOM score")
	r.in(kubeletApp, "run").between("kubelet.PreInitRuntimeService(", ".ApplyOOMScoreAdj(").lists(`kubeDeps\.RemoteRuntimeService(\.\w+|.)`, ".PodSandboxStats")

	r = relies(t, kelpsKubelet+"shutdown.go", "the container manager's annotations reach the runtime")
	r.in(kubelet, "Kubelet.GenerateRunContainerOptions").has("kl.containerManager.GetResources(")
	r.in(runtime, "newContainerAnnotations").has("range opts.Annotations")

	r = relies(t, kelpsKubelet+"shutdown.go", "CRI has only these calls; a new one that starts, stops or reports a container must be held or corrected during a stop")
	const cri, methods = "k8s.io/cri-api/pkg/apis", `(\w+)\(ctx `
	r.in(cri, "ContainerManager").lists(methods, "Attach", "CheckpointContainer", "ContainerStatus", "CreateContainer", "Exec", "ExecSync", "GetContainerEvents",
		"ListContainers", "RemoveContainer", "ReopenContainerLog", "StartContainer", "StopContainer", "UpdateContainerResources")
	r.in(cri, "PodSandboxManager").lists(methods, "CheckpointPod", "ListPodSandbox", "PodSandboxStatus", "PortForward", "RemovePodSandbox", "RestorePod",
		"RunPodSandbox", "StopPodSandbox", "UpdatePodSandboxResources")

	r = relies(t, kelpsKubelet+"prestop.go", "a container's annotations have its preStop hook and its ports")
	r.in(runtime, "containerPreStopHandlerLabel").has(`"io.kubernetes.container.preStopHandler"`)
	r.in(runtime, "containerPortsLabel").has(`"io.kubernetes.container.ports"`)
	r.in(runtime, "newContainerAnnotations").has("annotations[containerPreStopHandlerLabel]", "annotations[containerPortsLabel]")

	r = relies(t, kelpsKubelet+"stop.go", "a container's annotations have its pod's grace period")
	r.in(runtime, "podTerminationGracePeriodLabel").has(`"io.kubernetes.pod.terminationGracePeriod"`)
	r.in(runtime, "newContainerAnnotations").has("annotations[podTerminationGracePeriodLabel]")

	r = relies(t, kelpsKubelet+"interrupted.go", "these are the words in which a node's shutdown fails a pod")
	r.in(kubelet+"/nodeshutdown", "nodeShutdownReason").has(`"Terminated"`)
	r.in(kubelet+"/nodeshutdown", "nodeShutdownMessage").has(`"Pod was terminated in response to imminent node shutdown."`)
}

func TestTheKubeletsFiles(t *testing.T) {
	r := relies(t, kelpsKubelet+"checkpoints.go", "the names of the kubelet's checkpoints end in _state")
	for pkg, name := range map[string]string{
		"/cm/cpumanager": "cpuManagerStateFileName", "/cm/memorymanager": "memoryManagerStateFileName", "/cm/dra": "draManagerStateFileName",
		"/allocation": "allocatedPodsStateFile", "/kuberuntime": "actuatedPodsStateFile",
	} {
		r.in(kubelet+pkg, name).has(`_state"`)
	}

	r = relies(t, "internal/node/runtime/podusers/podusers.go", "the file userns is in a pod's folder for as long as the kubelet holds its IDs")
	r.in(kubelet+"/userns", "mappingsFile").has(`"userns"`)
	r.in(kubelet+"/userns", "UsernsManager.releaseWithLock").has("os.Remove(filepath.Join(m.kl.GetPodDir(pod), mappingsFile))")

	const pulls = kubelet + "/images/pullmanager"
	r = relies(t, "internal/node/containerd/image/pulled.go", "the kubelet's records of pulls have these paths, by which kelp syncs them")
	r.in(pulls, "NewFSPullRecordsAccessor").has(`filepath.Join(kubeletDir, "image_manager", "pulling")`, `filepath.Join(kubeletDir, "image_manager", "pulled")`)
	r.in(pulls, "cacheFilesSHA256Prefix").has(`"sha256-"`)
	r.in(pulls, "cacheFilename").has(`"%s%x", cacheFilesSHA256Prefix, sha256.Sum256([]byte(image))`)
	r.in(pulls, "fsPullRecordsAccessor.WriteImagePulledRecord").has("f.pulledDir, cacheFilename(pulledRecord.ImageRef)")

	r = relies(t, "internal/node/runtime/gvisor/mirror.go", "the kubelet updates a volume by renaming the link ..data_tmp to ..data")
	r.in(volume+"/util", "dataDirName").has(`"..data"`)
	r.in(volume+"/util", "newDataDirName").has(`"..data_tmp"`)
	r.in(volume+"/util", "AtomicWriter.Write").has("os.Rename(newDataDirPath, dataDirPath)")
}

func TestKubeProxysMetricsPort(t *testing.T) {
	const proxy = kubernetes + "cmd/kube-proxy/app"
	r := relies(t, "internal/node/daemons/proxy.go", "the flag points into the loaded configuration, and an empty address turns the port off")
	r.in(proxy, "Options.AddFlags").has(`Val: &o.config.MetricsBindAddress}, "metrics-bind-address"`)
	r.in(proxy, "serveMetrics").has("if len(bindAddress) == 0 { return }")
}

func TestKubeProxysRules(t *testing.T) {
	const nftables = kubernetes + "pkg/proxy/nftables"
	r := relies(t, "internal/node/net/nft/spread.go", "one rule draws an endpoint from a map whose keys count from 0")
	r.in(nftables, "Proxier.writeServiceToEndpointDNATs").has(`strconv.Itoa(i), ":"`, `"numgen random mod", len(endpoints), "map", "{", elements, "}",`)
	r.in(nftables, "Proxier.writeServiceToEndpointJumps").has(`strconv.Itoa(i), ":"`, `"numgen random mod", len(endpoints), "vmap", "{", elements, "}",`)

	r = relies(t, "internal/node/daemons/proxy.go", "this variable turns off the check of the kernel's version")
	r.in(nftables, "getNFTablesInterface").has(`os.Getenv("KUBE_PROXY_NFTABLES_SKIP_KERNEL_VERSION_CHECK") == ""`)
}

func TestTheKubeletsAuthenticator(t *testing.T) {
	r := relies(t, kelpsKubelet+"streams.go", "the authenticator is made before the kubelet, and given to the server after that")
	r.in(kubeletApp, "run").has("kubeDeps.Auth = auth", "RunKubelet(")
	r.in(kubeletApp, "RunKubelet").has("createAndInitKubelet(", "startKubelet(")
	r.in(kubeletApp, "startKubelet").has("k.ListenAndServe(ctx, kubeCfg, kubeDeps.TLSConfig, kubeDeps.Auth,")
}
