//go:build e2e

package e2e

import (
	"testing"

	"kelp/test/images"
)

const kindConfig = `kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
featureGates: {MutatingAdmissionPolicy: true}
runtimeConfig: {"api/alpha": "true"}
nodes:
- role: control-plane
  image: kindest/node:v1.30.0
  kubeadmConfigPatches:
  - |
    kind: InitConfiguration
    nodeRegistration: {kubeletExtraArgs: {node-labels: "ingress-ready=true"}}
  extraPortMappings: [{containerPort: 80, hostPort: 8080}]
- role: worker
  labels: {tier: db}
  extraMounts: [{hostPath: ./data, containerPath: /data}]
`

// widgets has an object before its definition and its namespace.
const widgets = `apiVersion: example.com/v1
kind: Widget
metadata: {name: first, namespace: shop}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
---
{apiVersion: v1, kind: Namespace, metadata: {name: shop}}
---
apiVersion: v1
kind: Pod
metadata: {name: db, namespace: shop}
spec:
  nodeSelector: {node-role.kubernetes.io/db: ""}
  tolerations: [{key: dedicated, operator: Exists}]
  containers: [{name: c, image: "localhost/app:1"}]
`

func TestAClusterFromOneFile(t *testing.T) {
	t.Parallel()
	s := newUser(t, newHost(t), "ann", ordinary)
	s.reportOnFailure()

	s.step("kind's file", func(s terminal) {
		s.write("kind.yaml", kindConfig)
		s.fails("sed s/extraMounts/extraMount/ kind.yaml >bad.yaml; kelp up --config bad.yaml", "bad.yaml:15", "extraMount")
		s.prints(upCommand+" --config kind.yaml 2>&1", "kind.yaml:7: nodes[0].image is ignored")
		s.saveImage(images.OCIArchive, "localhost/app:1", "app.tar")
		s.run("kelp image load app.tar; echo mounted >data/index.html")
		s.equals("kubectl get nodes -l ingress-ready=true -o name; kubectl get nodes -l tier=db -o name", "node/kelp\nnode/kelp-2")
		s.startPodSpec("web", `nodeSelector: {tier: db}
terminationGracePeriodSeconds: 0
volumes: [{name: v, hostPath: {path: /data}}]
containers: [{name: c, image: "localhost/app:1", command: [httpd, -f, -h, /v], ports: [{containerPort: 80, hostPort: 80}], volumeMounts: [{name: v, mountPath: /v}]}]`)
		s.eventually("curl -fsS --max-time 5 localhost:8080", "mounted")
		s.run("kubectl delete pod web; kelp down")
	})
	const up = "kelp up --config site/kelp.yaml"
	s.step("labels, taints and manifests", func(s terminal) {
		s.write("site/kelp.yaml", `apiVersion: kelp/v1
labels: {site: here}
nodes:
- taints: [{key: control, effect: NoSchedule}]
- labels: {node-role.kubernetes.io/db: ""}
  taints: [{key: dedicated, value: db, effect: NoSchedule}]
manifests: [objects]
`)
		s.write("site/objects/widgets.yaml", widgets)
		s.write("site/objects/a.json", `{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "word"}, "data": {"word": "one"}}`)
		s.run(up + "; kubectl get widget -n shop first")
		s.await("--for=condition=Ready -n shop pod/db")
		s.equals(`kubectl get nodes -l 'site=here,!tier,!ingress-ready' -o jsonpath='{..taints[*].key}'`, "control dedicated")
	})
	s.step("a bad manifest changes nothing", func(s terminal) {
		s.run("sed -i s/one/two/ site/objects/a.json")
		for text, want := range map[string]string{
			"a: 1\n b: 2\n":          "z.yaml: not valid YAML: line 2",
			"# comment\nkind: Pod\n": "z.yaml:2: an object needs",
			"\n{apiVersion: v1, kind: Gadget, metadata: {name: g}}":         "z.yaml:2: Gadget g",
			"{apiVersion: v1, kind: Secret, metadata: {name: s}, date: {}}": "z.yaml:1: Secret s",
			// No dry run can judge this one.
			"{apiVersion: v1, kind: Namespace, metadata: {name: new}}\n---\n{apiVersion: v1, kind: Service, metadata: {name: s, namespace: new}}": "z.yaml:3: Service s",
		} {
			s.write("site/objects/z.yaml", text)
			s.fails(up+" --registry", want)
			s.equals("kubectl get configmap word -o jsonpath={.data.word}; kelp status -o json | jq -j '.registry // empty'", "one")
		}
		s.eventually("kubectl get namespaces -o name | awk '/new/ { exit 1 }'")
	})
	s.step("the cluster comes back without its manifests", func(s terminal) {
		s.prints("kelp down --now; mv site/objects site/moved; "+upCommand+" 2>&1", "were not applied", "site/objects")
		s.run("rm site/moved/z.yaml; mv site/moved site/objects; " + upCommand)
		s.equals("kubectl get configmap word -o jsonpath={.data.word}", "two")
	})
}
