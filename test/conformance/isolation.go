package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"kelp/internal/contract/config"
)

// isolation is a way to isolate pods. The zero value leaves them as they are.
type isolation string

const (
	ownUsers   = `JSONPatch{op: "add", path: "/spec/hostUsers", value: false}`
	inGVisor   = `JSONPatch{op: "add", path: "/spec/runtimeClassName", value: "` + config.GVisorHandler + `"}`
	annotation = `has(object.metadata.annotations)
        ? JSONPatch{op: "add", path: "/metadata/annotations/` + config.UserNamespaceAnnotation + `", value: "true"}
        : JSONPatch{op: "add", path: "/metadata/annotations", value: {"` + config.UserNamespaceAnnotation + `": "true"}}`
)

// patches has what each isolation does to a new pod.
var patches = map[isolation][]string{
	"users":        {ownUsers},
	"gvisor":       {inGVisor},
	"annotated":    {inGVisor, annotation},
	"gvisor-users": {inGVisor, ownUsers},
}

func isolations() []isolation { return slices.Sorted(maps.Keys(patches)) }

func parseIsolation(s string) (isolation, error) {
	if patches[isolation(s)] == nil {
		return "", fmt.Errorf("want one of %s", isolations())
	}
	return isolation(s), nil
}

// exclusions are the tests that cannot run in some modes. The mode "" has those of the
// wider suite that no rootless node can run, and those that Traefik fails in any cluster. Such a test
// would wait for minutes and fail, or pass with a pod that is not isolated.
var exclusions = []struct {
	// words are parts of the tests' names.
	words []string
	modes []isolation
	cause string
}{
	{
		[]string{"if pod uses host network", "hostAliases and hostNetwork", "KubeletManagedEtcHosts"}, isolations(),
		"Its pod has hostNetwork, which Kubernetes refuses with hostUsers: false, and kelp in gVisor.",
	},
	{[]string{"[sig-node] RuntimeClass "}, isolations(), "Its pod names a RuntimeClass of its own."},
	{[]string{"PodOSRejection"}, []isolation{"users", "gvisor-users"}, "Its pod is for Windows, which Kubernetes refuses with hostUsers: false."},
	{
		[]string{"[sig-storage] HostPath ", "container restart policy should not trigger PodFailurePolicy"}, []isolation{"annotated", "gvisor-users"},
		"Its pod mounts the node's /tmp, which gVisor cannot map to the pod's IDs, so kelp refuses it.",
	},
	{[]string{"[LocalVolumeType: block", "loopback local block volume"}, []isolation{""}, "It needs a loop device, which only the host's root may set up."},
	{[]string{"PersistentVolumes NFS ", "[NFS]"}, []isolation{""}, "It needs the kernel's NFS, which only the host's root may mount."},
	{
		[]string{"MutableCSINodeAllocatableCount", "Volume metrics PVC ", "Volume metrics Ephemeral "}, []isolation{""},
		"It needs the images of the hostpath CSI driver and its sidecars, which are not built here.",
	},
	// These are newer than the version of Gateway API for which this Traefik was built and reported.
	{[]string{"GatewayListenerUnsupportedProtocol"}, []isolation{""}, "Traefik rejects a whole Gateway for one listener that it does not support."},
	{[]string{"HTTPRouteMultipleGateways"}, []isolation{""}, "Traefik serves all Gateways at one address, so it cannot tell their routes apart."},
	{[]string{"HTTPRouteNoBackendRefs"}, []isolation{""}, "Traefik answers 503 for a rule with no backend, and the test expects 500."},
}

// rulesOut says why the named test cannot run in this mode, or returns "".
func (mode isolation) rulesOut(name string) string {
	for _, e := range exclusions {
		if slices.Contains(e.modes, mode) && (test{Name: name}).has(e.words...) {
			return e.cause
		}
	}
	return ""
}

// forcingPolicy leaves alone a pod that names a RuntimeClass, and the framework's two
// helpers that need the node's network: a client and a registry.
const forcingPolicy = `apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata: {name: isolate}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]
  matchConditions:
  - {name: no-class, expression: "!has(object.spec.runtimeClassName)"}
  - {name: not-the-client, expression: "object.metadata.?name.orValue('') != 'host-test-container-pod'"}
  - {name: not-the-registry, expression: "object.metadata.?generateName.orValue('') != 'test-registry-'"}
  failurePolicy: Fail
  reinvocationPolicy: Never
  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: >
        [%s]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata: {name: isolate}
spec: {policyName: isolate}
`

// forceIsolation returns once the API server isolates each new pod.
func (b *testbed) forceIsolation(ctx context.Context) error {
	if b.isolation == "" {
		return nil
	}
	_, err := b.user.Run(ctx, "sh", "-ec", `echo "$0" | kubectl apply -f -
		for try in $(seq 120); do
			kubectl run trial --image none --dry-run=server -o yaml | grep -E 'hostUsers|runtimeClassName' && exit
			sleep 1
		done
		echo the policy that isolates pods has no effect; exit 1`, fmt.Sprintf(forcingPolicy, strings.Join(patches[b.isolation], ", ")))
	return err
}
