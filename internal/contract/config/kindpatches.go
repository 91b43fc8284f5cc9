package config

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// A nodePatch is what a patch of kubeadm's config says of a node.
type nodePatch struct {
	// kind is InitConfiguration for the first node, and JoinConfiguration for the others.
	kind string
	NodeSettings
}

func (p nodePatch) applyTo(s *NodeSettings, first bool) {
	if first == (p.kind == "InitConfiguration") && p.HasLabelsOrTaints() {
		s.Labels, s.Taints = Flags(s.Labels).With(p.Labels), append(s.Taints, p.Taints...)
	}
}

// patches carries over what kind's users set through kubeadm, and names the rest.
func (t *translation) patches(prefix string, given kindPatches) (forNodes []nodePatch) {
	const instead = "kelp runs no kubeadm; its own file has the components' flags and configs"
	t.ignore(given.KubeadmConfigPatchesJSON6902 != nil, prefix+"kubeadmConfigPatchesJSON6902", instead)
	for i, text := range given.KubeadmConfigPatches {
		path := fmt.Sprintf("%skubeadmConfigPatches[%d]", prefix, i)
		var patch map[string]any
		if err := yaml.Unmarshal([]byte(text), &patch); err != nil {
			t.failf(path, "is not valid YAML: %v", strings.TrimPrefix(err.Error(), "yaml: "))
			continue
		}
		kind, _ := take(patch, "kind").(string)
		_, _ = take(patch, "apiVersion"), take(patch, "metadata")
		switch kind {
		case "InitConfiguration", "JoinConfiguration":
			forNodes = append(forNodes, t.registration(path, kind, patch))
		case "ClusterConfiguration":
			t.clusterPatch(patch)
		case "KubeletConfiguration":
			t.Kubelet.Config, patch = lay(patch, t.Kubelet.Config), nil
		}
		if left := leaves("", patch); left != nil {
			t.note(path, "has fields that are ignored (%s): %s", strings.Join(left, ", "), instead)
		}
	}
	return forNodes
}

func (t *translation) registration(path, kind string, patch map[string]any) nodePatch {
	p := nodePatch{kind, NodeSettings{Labels: map[string]string{}}}
	registration, _ := patch["nodeRegistration"].(map[string]any)
	if err := convert(take(registration, "taints"), &p.Taints); err != nil {
		t.failf(path, "nodeRegistration.taints is not a list of taints")
	}
	flags := takeFlags(registration, "kubeletExtraArgs")
	for label := range strings.FieldsFuncSeq(flags["node-labels"], func(r rune) bool { return r == ',' }) {
		key, value, _ := strings.Cut(strings.TrimSpace(label), "=")
		p.Labels[key] = value
	}
	delete(flags, "node-labels")
	for name, value := range flags {
		registration["kubeletExtraArgs."+name] = value
	}
	return p
}

func (t *translation) clusterPatch(patch map[string]any) {
	for name, own := range map[string]*Flags{"apiServer": &t.APIServer.Flags, "controllerManager": &t.ControllerManager.Flags, "scheduler": &t.Scheduler.Flags} {
		component, _ := patch[name].(map[string]any)
		flags := takeFlags(component, "extraArgs")
		// These two are kelp's to set.
		for _, flag := range []string{"feature-gates", "bind-address"} {
			if value, ok := flags[flag]; ok {
				component["extraArgs."+flag] = value
				delete(flags, flag)
			}
		}
		if len(flags) > 0 {
			*own = own.With(flags)
		}
	}
	apiServer, _ := patch["apiServer"].(map[string]any)
	names, _ := take(apiServer, "certSANs").([]any)
	for _, name := range names {
		t.APIServer.Names = append(t.APIServer.Names, fmt.Sprint(name))
	}
}

// take removes a field, and returns its value.
func take(fields map[string]any, name string) any {
	defer delete(fields, name)
	return fields[name]
}

// takeFlags reads both of kubeadm's forms: a map, and a list of names and values.
func takeFlags(fields map[string]any, name string) Flags {
	flags := Flags{}
	switch given := take(fields, name).(type) {
	case map[string]any:
		for name, value := range given {
			flags[name] = fmt.Sprint(value)
		}
	case []any:
		for _, item := range given {
			flag, _ := item.(map[string]any)
			flags[fmt.Sprint(flag["name"])] = fmt.Sprint(flag["value"])
		}
	}
	return flags
}

// leaves lists the paths of the values in fields.
func leaves(prefix string, fields map[string]any) (paths []string) {
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		if below, ok := fields[name].(map[string]any); ok {
			paths = append(paths, leaves(prefix+name+".", below)...)
		} else {
			paths = append(paths, prefix+name)
		}
	}
	return paths
}
