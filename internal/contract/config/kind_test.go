package config

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"
)

const kindHeader = "kind: Cluster\napiVersion: " + kindAPIVersion + "\n"

func readText(text string) (Config, error) {
	return Read(strings.NewReader(text), "f.yaml", "/dir", "/home")
}

func TestKindsFieldsAreCarriedOverOrNamed(t *testing.T) {
	t.Chdir("/")
	got, err := readText(kindHeader + `name: dev
featureGates: {Gate: true}
runtimeConfig: {b/v1: true, api/alpha: "false"}
networking: {ipFamily: dual, podSubnet: "10.1.0.0/16,fd00:1::/56", apiServerPort: 6443, disableDefaultCNI: true, kubeProxyMode: ipvs}
containerdConfigPatches: [x]
kubeadmConfigPatches:
- |
  kind: ClusterConfiguration
  apiServer: {certSANs: [api.example], extraArgs: [{name: v, value: "2"}], extraVolumes: [{}]}
  scheduler: {extraArgs: {bind-address: 0.0.0.0}}
- "{kind: KubeletConfiguration, maxPods: 50}"
nodes:
- role: worker
  labels: {tier: db}
  extraMounts: [{hostPath: data, containerPath: /data, readOnly: true, propagation: Bidirectional}]
  kubeadmConfigPatches: ["{kind: JoinConfiguration, nodeRegistration: {taints: [{key: a, effect: NoExecute}], kubeletExtraArgs: {v: 4}}}"]
- image: kindest/node
  kubeadmConfigPatches: ["{kind: InitConfiguration, nodeRegistration: {kubeletExtraArgs: {node-labels: 'a=b,c=d'}}}"]
  extraPortMappings: [{containerPort: 80, hostPort: 8080, listenAddress: 0.0.0.0}, {containerPort: 53, hostPort: 5353, protocol: udp}, {containerPort: 81}]
- role: control-plane
`)
	want, wantErr := readText(`apiVersion: kelp/v1
featureGates: {Gate: true}
apiServer: {port: 6443, names: [api.example], flags: {v: 2, runtime-config: "api/alpha=false,b/v1=true"}}
kubelet: {config: {maxPods: 50}}
mounts: [{host: /data, node: /data, readOnly: true}]
network:
  dualStack: true
  podCIDR: 10.1.0.0/16
  ipv6: {podCIDR: "fd00:1::/56"}
  portMappings: [{port: 80, hostPort: 8080, protocol: TCP}, {port: 53, hostPort: 5353, protocol: UDP}]
nodes: [{labels: {a: b, c: d}}, {labels: {tier: db}, taints: [{key: a, effect: NoExecute}]}, {}]
`)
	if err != nil || wantErr != nil {
		t.Fatal(err, wantErr)
	} else if differ := Changed(got, want); differ != nil {
		t.Errorf("%q differ: %+v", differ, got)
	}
	notes, _ := got.FromKind()
	named := []string{
		"f.yaml:3: name ", "f.yaml:6: networking.disableDefaultCNI", "networking.kubeProxyMode", "f.yaml:7: containerdConfigPatches ",
		"(apiServer.extraVolumes, scheduler.extraArgs.bind-address)", "f.yaml:17: nodes[0].extraMounts[0].propagation", "nodes[0].extraMounts[0] applies to every node",
		"(nodeRegistration.kubeletExtraArgs.v)", "f.yaml:19: nodes[1].image", "extraPortMappings[0].listenAddress", "extraPortMappings[2].hostPort", "f.yaml:22: nodes[2].role",
	}
	all := strings.Join(notes, "\n")
	for _, field := range named {
		if !strings.Contains(all, field) || len(notes) != len(named) {
			t.Fatalf("want %q among %d notes:\n%s", field, len(named), all)
		}
	}
}

func TestFaultsInNodesAndInKindsFiles(t *testing.T) {
	const own = "apiVersion: kelp/v1\n"
	for text, want := range map[string]string{
		kindHeader + "nodes:\n- rol: worker":                                                 "f.yaml:4: nodes[0].rol: unknown field",
		kindHeader + "nodes: [{role: worker}]":                                               "f.yaml:3: nodes: none has",
		kindHeader + "nodes:\n- role: boss":                                                  "f.yaml:4: nodes[0].role",
		kindHeader + "nodes:\n- role: worker\n  labels: {a b: c}\n- {}":                      "f.yaml:5: nodes[0].labels:",
		kindHeader + "nodes:\n- extraMounts:\n  - {hostPath: /a, containerPath: /proc}":      "f.yaml:5: nodes[0].extraMounts[0]: the node needs",
		kindHeader + "nodes:\n- extraPortMappings:\n  - {containerPort: 1, hostPort: 70000}": "f.yaml:5: nodes[0].extraPortMappings[0].hostPort",
		kindHeader + "networking:\n  podSubnet: 10.0.0.0/30":                                 "f.yaml:4: networking.podSubnet",
		kindHeader + "kubeadmConfigPatches: ['a: [']":                                        "f.yaml:3: kubeadmConfigPatches[0]: is not valid YAML",
		"apiVersion: kind.sigs.k8s.io/v1alpha3":                                              kindAPIVersion,
		own + "nodes:\n- {}\n- taints: [{key: a}]":                                           "f.yaml:4: nodes[1].taints[0].effect",
		own + "labels:\n  a/b/c: d":                                                          "f.yaml:3: labels.a/b/c: the key",
		own + "labels: {a: -b}":                                                              "the value",
		own + "labels: {kubernetes.io/hostname: a}":                                          "sets this label itself",
		own + "nodes: {a: b}":                                                                "f.yaml:2: nodes: want a whole number",
		own + "manifests:\n- https://example.com/a.yaml":                                     "f.yaml:3: manifests[0]: kelp reads no URL",
	} {
		if _, err := readText(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s\ngave %v, want %q", text, err, want)
		}
	}
}

func TestNodesAreANumberOrAList(t *testing.T) {
	c, err := readText("apiVersion: kelp/v1\nlabels: {a: all, b: all}\ntaints: [{key: k, value: all, effect: NoSchedule}]\nnodes: [{}, {labels: {a: own}, taints: [{key: k, value: own, effect: NoSchedule}]}]")
	want := NodeSettings{map[string]string{"a": "own", "b": "all"}, []Taint{{"k", "own", "NoSchedule"}}}
	if c.Nodes = c.Nodes.Resized(3); err != nil || !reflect.DeepEqual(c.SettingsOf(1), want) || !reflect.DeepEqual(c.SettingsOf(2), c.NodeSettings) {
		t.Errorf("the nodes have %+v and %+v: %v", c.SettingsOf(1), c.SettingsOf(2), err)
	}
	// Released records have the number.
	for _, text := range []string{`{}`, `{"nodes":2}`, `{"nodes":[{},{"labels":{"a":"b"}}]}`} {
		var stored Config
		err := json.Unmarshal([]byte(text), &stored)
		if again, _ := json.Marshal(stored); err != nil || string(again) != text {
			t.Errorf("%s is stored as %s: %v", text, again, err)
		}
	}
}
