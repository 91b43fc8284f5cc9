package config

import (
	"maps"
	"reflect"
	"slices"
)

// Changed lists the paths of the settings in which a and b differ.
func Changed(a, b Config) []string {
	var before, after map[string]any
	// A Config always has a JSON form.
	_, _ = convert(a, &before), convert(b, &after)
	return changed("", before, after)
}

// ComponentsDiffer reports whether a and b set up Kubernetes' components differently.
func ComponentsDiffer(a, b Config) bool {
	components := func(c Config) Config {
		return Config{
			FeatureGates: c.FeatureGates, APIServer: APIServer{Flags: c.APIServer.Flags},
			ControllerManager: c.ControllerManager, Scheduler: c.Scheduler, Kubelet: c.Kubelet, KubeProxy: c.KubeProxy,
		}
	}
	return len(Changed(components(a), components(b))) > 0
}

func changed(prefix string, a, b map[string]any) []string {
	all := map[string]any{}
	maps.Copy(all, a)
	maps.Copy(all, b)
	var paths []string
	for _, key := range slices.Sorted(maps.Keys(all)) {
		if _, isSection := all[key].(map[string]any); isSection {
			subA, _ := a[key].(map[string]any)
			subB, _ := b[key].(map[string]any)
			paths = append(paths, changed(prefix+key+".", subA, subB)...)
		} else if !reflect.DeepEqual(a[key], b[key]) {
			paths = append(paths, prefix+key)
		}
	}
	return paths
}
