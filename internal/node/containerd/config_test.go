package containerd

import (
	"bytes"
	"slices"
	"testing"

	"github.com/containerd/plugin"
	"github.com/containerd/plugin/registry"
	"github.com/pelletier/go-toml/v2"

	"kelp/internal/contract/plan"
)

// containerd only logs a setting that it does not know.
func TestEverySettingIsKnownToItsPlugin(t *testing.T) {
	registerAPI()
	known := registry.Graph(func(*plugin.Registration) bool { return false })
	find := func(uri string) plugin.Registration {
		i := slices.IndexFunc(known, func(r plugin.Registration) bool { return r.URI() == uri })
		if i < 0 {
			t.Fatalf("no plugin is %s", uri)
		}
		return known[i]
	}
	for _, snapshotter := range []string{"overlayfs", "native"} {
		config := serverConfig(&plan.Node{Snapshotter: snapshotter})
		for _, uri := range slices.Concat(config.RequiredPlugins, config.DisabledPlugins) {
			find(uri)
		}
		for uri, settings := range config.Plugins {
			text, err := toml.Marshal(settings)
			if err == nil {
				err = toml.NewDecoder(bytes.NewReader(text)).DisallowUnknownFields().Decode(find(uri).Config)
			}
			if err != nil {
				t.Errorf("%s: %v in\n%s", uri, err, text)
			}
		}
	}
}
