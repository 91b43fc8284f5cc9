package upstream

import "testing"

const (
	apiServer = "k8s.io/apiserver/pkg/"
	etcd      = "go.etcd.io/etcd/server/v3/"

	kelpsControlPlane = "internal/node/controlplane/"
)

func TestTheAPIServersStart(t *testing.T) {
	r := relies(t, kelpsControlPlane+"apiserver.go", "serveAPI takes every step that upstream's Run takes")
	r.in(kubernetes+"cmd/kube-apiserver/app", "Run").between("opts.InformerName == nil", "prepared.Run(ctx)").
		lists(`(\w+)\(`, "NewInformerName", "NewConfig", "Complete", "CreateServerChain", "PrepareRun")

	r = relies(t, kelpsControlPlane+"builtin.go", "the server shares its config's set of disabled hooks, and skips a hook that is in it")
	r.in(apiServer+"server", "completedConfig.New").has("disabledPostStartHooks: c.DisabledPostStartHooks,")
	r.in(apiServer+"server", "GenericAPIServer.AddPostStartHook").has("if s.disabledPostStartHooks.Has(name) {")

	r = relies(t, kelpsControlPlane+"builtin.go", "upstream's two hooks create these objects, and no others")
	r.in(kubernetes+"pkg/registry/rbac/rest", "RESTStorageProvider.PostStartHook").lists(`bootstrappolicy\.(\w+)`,
		"ClusterRoles", "ControllerRoles", "ClusterRoleBindings", "ControllerRoleBindings", "NamespaceRoles", "NamespaceRoleBindings",
		"ClusterRolesToAggregate", "ClusterRoleBindingsToSplit")
	r.in(kubernetes+"pkg/registry/scheduling/rest", "AddSystemPriorityClasses").lists(`range ([\w.]+)`, "schedulingapiv1.SystemPriorityClasses")

	r = relies(t, kelpsControlPlane+"builtin.go", "a write that comes before admission control is ready looks again every 100 ms")
	r.in(apiServer+"admission", "Handler.WaitForReady").has("time.After(100 * time.Millisecond)")

	r = relies(t, kelpsControlPlane+"accounts.go", "the controller manager makes its controllers' accounts through its config's client")
	r.in(kubernetes+"cmd/kube-controller-manager/app", "createClientBuilders").has("clientbuilder.NewDynamicClientBuilder(", "c.Client.CoreV1(),", "metav1.NamespaceSystem)")

	r = relies(t, kelpsControlPlane+"nodes.go", "the TTL controller gives a small cluster's nodes 0, and corrects only another value")
	r.in(kubernetes+"pkg/controller/ttl", "ttlBoundaries").has("{sizeMin: 0, sizeMax: 100, ttlSeconds: 0}")
	r.in(kubernetes+"pkg/controller/ttl", "Controller.updateNodeIfNeeded").has("if ok && currentTTL == desiredTTL { return nil }")

	r = relies(t, kelpsControlPlane+"openapi.go", "with SkipOpenAPIInstallation, the server builds no OpenAPI document")
	r.in(apiServer+"server", "GenericAPIServer.PrepareRun").has("!s.skipOpenAPIInstallation {", ".InstallV2(", "!s.skipOpenAPIInstallation {", ".InstallV3(")

	r = relies(t, kelpsControlPlane+"health.go", "/readyz gives each check that fails a line of this form")
	r.in(apiServer+"server/healthz", "handleRootHealth").has(`"[-]%s failed`)
}

func TestTheKeysThatAFullEtcdMustTake(t *testing.T) {
	r := relies(t, kelpsControlPlane+"etcdspace/etcdspace.go", "these are the API server's keys for compactions, its own leases and Nodes")
	r.in(apiServer+"storage/etcd3", "compactRevKey").has(`"compact_rev_key"`)
	r.in(kubernetes+"pkg/controlplane", "Config.createLeaseReconciler").has(`"/masterleases/"`)
	r.in(kubernetes+"pkg/kubeapiserver", "SpecialDefaultResourcePrefixes").has(`Resource: "nodes"}: "minions"`)
	r.in(kubernetes+"pkg/kubeapiserver/options", "DefaultEtcdPathPrefix").has(`"/registry"`)

	r = relies(t, kelpsControlPlane+"etcdspace/etcdspace.go", "the API server creates and updates objects in transactions")
	r.in(apiServer+"storage/etcd3", "store.Create").has(".OptimisticPut(")
	r.in(apiServer+"storage/etcd3", "store.GuaranteedUpdate").has(".OptimisticPut(")
	r.in("go.etcd.io/etcd/client/v3/kubernetes", "Client.OptimisticPut").has(".Txn(ctx)", ").Then( clientv3.OpPut(")
}

func TestEtcdsFiles(t *testing.T) {
	r := relies(t, kelpsControlPlane+"etcdcheck/etcdcheck.go", "a database that a leader has sent lies under this name until it is put in place")
	r.in(etcd+"etcdserver/api/snap", "Snapshotter.dbFilePath").has(`"%016x.snap.db"`)
}

func TestWhatTheControlPlaneSharesAndDefers(t *testing.T) {
	r := relies(t, kelpsControlPlane+"etcd/connection.go", "this variable has the type that kelp gives it")
	r.in(apiServer+"storage/storagebackend/factory", "newETCD3Client").has("func(c storagebackend.TransportConfig) (*kubernetes.Client, error) {")

	const manager = kubernetes + "cmd/kube-controller-manager/app"
	r = relies(t, kelpsControlPlane+"policystatus.go", "the controller needs only these parts of its context, which upstream makes as kelp does")
	r.in(manager, "newValidatingAdmissionPolicyStatusController").lists(`controllerContext\.(\w+(?:\.Admissionregistration\(\)\.V1\(\)\.\w+)?)`,
		"ClientBuilder", "NewClient", "RESTMapper", "InformerFactory.Admissionregistration().V1().ValidatingAdmissionPolicies", "ComponentConfig")
	r.in(manager, "createClientBuilders").lists(`clientbuilder\.(\w+)[({]`, "SimpleControllerClientBuilder", "NewDynamicClientBuilder")
	r.in("k8s.io/controller-manager/app", "IsControllerEnabled").has("range controllers {", `if ctrl == "-"+name { return false }`)
}
