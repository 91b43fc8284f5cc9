package upstream

import "testing"

const (
	containerd = "github.com/containerd/containerd/v2/"
	criServer  = containerd + "internal/cri/server"

	kelpsContainerd = "internal/node/containerd/"
	kelpsRuntime    = "internal/node/runtime/"
)

func TestContainerdsPlugins(t *testing.T) {
	r := relies(t, kelpsContainerd+"api.go", "upstream's server takes each gRPC plugin that has this method")
	r.in(containerd+"plugins/server/grpc", "init").has("interface { Register(*grpc.Server) error }", "plugins.GRPCPlugin")

	r = relies(t, kelpsContainerd+"users.go", "a client leaves a pod's IDs to a snapshotter that has the capability remap-ids")
	r.in(containerd+"client", "capaRemapIDs").has(`"remap-ids"`)
	r.in(containerd+"client", "resolveSnapshotOptions").has("if slices.Contains(capabs, capaRemapIDs) { return parent, nil }")

	r = relies(t, kelpsContainerd+"users.go", "CRI reaches snapshots, containers and sandboxes' records through the plugins that kelp wraps")
	r.in(containerd+"plugins/cri", "initCRIService").has("containerd.WithInMemoryServices(ic)")
	r.in(containerd+"client", "WithInMemoryServices").has("plugins.SandboxStorePlugin:", "srv.SnapshotsService:", "srv.ContainersService:")

	r = relies(t, kelpsContainerd+"pull.go", "CRI pulls through the transfer plugin, unless a setting that kelp does not make says otherwise")
	r.in(criServer+"/images", "CRIImageService.PullImage").has("if c.config.UseLocalImagePull {", "} else {", "c.pullImageWithTransferService(")
	r.in(containerd+"internal/cri/config", "DefaultImageConfig").lacks("UseLocalImagePull")
}

func TestTheStartOfASandbox(t *testing.T) {
	r := relies(t, kelpsRuntime+"podusers/netns.go", "CRI makes a pod's network namespace, records it, and only then uses it")
	r.in(criServer, "criService.RunPodSandbox").has("c.setupNetnsWithinUserns(", "sandbox.NetNSPath = sandbox.NetNS.GetPath()",
		"AddExtension(podsandbox.MetadataKey, &sandbox.Metadata)", "c.client.SandboxStore().Update(ctx,", "c.setupPodNetwork(", ".StartSandbox(")

	r = relies(t, kelpsRuntime+"podusers/netns.go", "a sandbox's extension called metadata has Metadata.NetNSPath, also while that is empty")
	r.in(criServer+"/podsandbox", "MetadataKey").has(`"metadata"`)
	const store = containerd + "internal/cri/store/sandbox"
	r.in(store, "Metadata.MarshalJSON").has("versionedMetadata{", "Metadata: metadataInternal(*c)")
	r.in(store, "versionedMetadata").lacks("json:")
	r.in(store, "Metadata").has("NetNSPath string")
	r.in(store, "Metadata").lacks("json:")

	r = relies(t, kelpsContainerd+"netns.go", "pods' network namespaces are /var/run/netns/cni-*")
	r.in(criServer, "criService.RunPodSandbox").has(`netnsMountDir = "/var/run/netns"`)
	r.in(containerd+"pkg/netns", "newNS").has(`"cni-%x`)

	r = relies(t, kelpsRuntime+"gvisor/shares.go", "a spec has these annotations")
	for name, value := range map[string]string{
		"SandboxID": "sandbox-id", "SandboxUID": "sandbox-uid", "SandboxLogDir": "sandbox-log-directory", "ContainerName": "container-name", "ContainerType": "container-type",
	} {
		r.in(containerd+"internal/cri/annotations", name).has(`"io.kubernetes.cri.` + value + `"`)
		r.in(containerd+"internal/cri/annotations", "DefaultCRIAnnotations").has("WithAnnotation(" + name + ",")
	}
}

func TestRunningContainers(t *testing.T) {
	r := relies(t, kelpsContainerd+"task", "CRI needs no event of a task but an OOM kill, since it waits for each exit")
	r.in(criServer, "criService.Run").lists(`topic..("[^"]+")`, `"/tasks/oom"`, `"/images/"`)
	r.in(criServer, "criService.StartContainer").has("exitCh, err := task.Wait(", "c.startContainerExitMonitor(")

	r = relies(t, kelpsContainerd+"task/manager.go", "containerd leaves a link among its bundles alone, and CRI looks for a container's root there")
	r.in(containerd+"core/runtime/v2", "ShimManager.loadShims").has("if !sd.IsDir() { continue }")
	r.in(criServer, "criService.findContainerTaskRootfs").has(`string(plugins.RuntimePluginV2) + ".task"`)

	r = relies(t, kelpsContainerd+"tasks.go", "CRI finds in a container's figures that it was killed for its memory")
	r.in(criServer, "criService.oomMetricsEventOccurred").has("GetMemoryOomControl().GetOomKill() > 0", "GetMemoryEvents().GetOomKill() > 0")

	r = relies(t, kelpsRuntime+"shim/container.go", "runc widens a process's affinity as it starts it, and not for an exec that has an initial one")
	const runc = "github.com/opencontainers/runc/libcontainer"
	r.in(runc, "initProcess.start").has("tryResetCPUAffinity(")
	r.in(runc, "setnsProcess.setFinalCPUAffinity").has("aff.Initial == nil", "tryResetCPUAffinity(")
}

func TestContainerdsFiles(t *testing.T) {
	r := relies(t, kelpsContainerd+"store", "containerd keeps its databases, blobs and layers under these names; kelp would take files under others for lost ones")
	r.in(containerd+"plugins", "MetadataPlugin").has(`"io.containerd.metadata.v1"`)
	r.in(containerd+"plugins", "ContentPlugin").has(`"io.containerd.content.v1"`)
	r.in(containerd+"plugins", "SnapshotPlugin").has(`"io.containerd.snapshotter.v1"`)
	r.in(containerd+"plugins/metadata", "init").has(`ID: "bolt"`, `filepath.Join(root, "meta.db")`)
	r.in(containerd+"plugins/content/local/plugin", "init").has(`ID: "content"`)
	r.in(containerd+"plugins/content/local", "store.blobPath").has(`filepath.Join(s.root, "blobs", dgst.Algorithm().String(), dgst.Encoded())`)
	r.in(containerd+"plugins/content/local", "store.ingestRoot").has(`filepath.Join(s.root, "ingest",`)
	r.in(containerd+"plugins/services/introspection", "Local.uuidPath").has(`filepath.Join(l.root, "uuid")`)
	for _, snapshotter := range []string{"overlay", "native"} {
		r.in(containerd+"plugins/snapshots/"+snapshotter, "NewSnapshotter").has(`filepath.Join(root, "metadata.db")`, `filepath.Join(root, "snapshots")`)
	}

	const metadata = containerd + "core/metadata"
	r = relies(t, kelpsContainerd+"store/store.go", "the database has snapshots and their children in these buckets, and a lease its end in this label")
	r.in(metadata, "schemaVersion").has(`"v1"`)
	r.in(metadata, "getSnapshotterBucket").has("bucketKeyVersion, []byte(namespace), bucketKeyObjectSnapshots, []byte(snapshotter)")
	r.in(metadata, "bucketKeyObjectSnapshots").has(`"snapshots"`)
	r.in(metadata, "bucketKeyChildren").has(`"children"`)
	r.in(containerd+"core/leases", "WithExpiration").has(`"containerd.io/gc.expire"`)

	r = relies(t, kelpsContainerd+"store/unpack.go", "this label of an image's config keeps its top layer")
	r.in(containerd+"client", "image.Unpack").has(`"containerd.io/gc.ref.snapshot.%s"`)

	r = relies(t, kelpsContainerd+"image/load.go", "these are the words for a layer that is not the one that its image names")
	r.in(containerd+"pkg/rootfs", "applyLayers").has(`"wrong diff id`)
}
