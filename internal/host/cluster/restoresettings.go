package cluster

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"kelp/internal/contract/config"
	"kelp/internal/host/state"
	"kelp/internal/sys/subpath"
	"kelp/internal/sys/untrusted"
)

// restoredSettings lays what the user gave over a snapshot's settings, and has a
// note on each of those that is not in force.
func restoredSettings(c state.Cluster, saved config.Config, given Settings) (cfg config.Config, notes []string, err error) {
	// Images' names have the registry's port, so it stays if it can.
	port := saved.Registry.Port
	if port != 0 && freeRegistryPort(c, port) != port {
		saved.Registry.Port = 0
	}
	cfg = portable(saved)
	if given.File != nil {
		if cfg, err = given.File.Over(cfg); err != nil {
			return cfg, nil, err
		}
	}
	given.File = new(cfg)
	if cfg, err = given.apply(c, config.Config{}); err != nil {
		return cfg, nil, err
	}
	if err := checkNeededMounts(saved.Mounts, cfg); err != nil {
		return cfg, nil, err
	}

	if cfg.Registry.Enabled && port != 0 && cfg.Registry.Port != port {
		notes = append(notes, fmt.Sprintf("the registry's images are now at %s, so pods that name localhost:%d do not get them", cfg.Registry.Host(), port))
	}
	var dropped, replaced []string
	wasSet, ofHost := config.Changed(config.Config{}, saved), config.Changed(portable(saved), saved)
	for _, setting := range config.Changed(saved, cfg) {
		if slices.Contains(ofHost, setting) {
			dropped = append(dropped, setting)
		} else if slices.Contains(wasSet, setting) {
			replaced = append(replaced, setting)
		}
	}
	if len(dropped) > 0 {
		notes = append(notes, "a snapshot's settings for its host are not restored, and these differ from it: "+strings.Join(dropped, ", ")+"; --config sets them")
	}
	if len(replaced) > 0 {
		notes = append(notes, "--config replaces these settings of the snapshot: "+strings.Join(replaced, ", "))
	}
	for _, m := range saved.Mounts {
		if _, ok := mountOf(cfg.Mounts, m.Node); !ok {
			notes = append(notes, fmt.Sprintf("pods no longer find the host's files at %s; --mount %s would show them", m.Node, m))
		}
	}
	for i := range notes {
		notes[i] = untrusted.Text(notes[i])
	}
	return cfg, notes, nil
}

// portable returns the settings that act inside the cluster. A snapshot may be
// anyone's, so it must not open this host's files, ports or logins to its pods.
func portable(c config.Config) config.Config {
	return config.Config{
		APIVersion: c.APIVersion, Kind: c.Kind, NodeSettings: c.NodeSettings,
		Network: config.Network{
			Ranges: c.Network.Ranges, DualStack: c.Network.DualStack, IPv6: c.Network.IPv6, DenyEgress: c.Network.DenyEgress,
		},
		Registry:       c.Registry,
		UserNamespaces: c.UserNamespaces, GVisor: c.GVisor, Sysctls: c.Sysctls, FeatureGates: c.FeatureGates, Etcd: c.Etcd,
		APIServer:         config.APIServer{Names: c.APIServer.Names, Flags: c.APIServer.Flags},
		ControllerManager: c.ControllerManager, Scheduler: c.Scheduler, Kubelet: c.Kubelet, KubeProxy: c.KubeProxy,
	}
}

// checkNeededMounts fails if a component's setting names a file in one of the
// snapshot's mounts, and cfg does not have that file.
func checkNeededMounts(saved []config.Mount, cfg config.Config) error {
	var errs []error
	paths := pathsIn(cfg)
	for _, setting := range slices.Sorted(maps.Keys(paths)) {
		for _, file := range paths[setting] {
			old, wasMounted := mountOf(saved, file)
			now, isMounted := mountOf(cfg.Mounts, file)
			onHost := filepath.Join(now.Host, strings.TrimPrefix(file, now.Node))
			// Other settings may name what a component creates, such as a log.
			isInput := strings.HasSuffix(setting, "-file") || strings.HasSuffix(setting, "File") || strings.HasSuffix(setting, "config")
			if wasMounted && !isMounted {
				errs = append(errs, fmt.Errorf("%s names %s, which was in a mount, and a snapshot's mounts are not restored; add --mount %s, or give another folder of the host for that path", setting, file, old))
			} else if wasMounted && isInput && !strings.HasSuffix(setting, "log-file") {
				if _, err := os.Lstat(onHost); errors.Is(err, fs.ErrNotExist) {
					errs = append(errs, fmt.Errorf("%s names %s, and the mount %s has no such file; put it at %s", setting, file, now, onHost))
				}
			}
		}
	}
	if err := errors.Join(errs...); err != nil {
		return errors.New(untrusted.Text(err.Error()))
	}
	return nil
}

// mountOf returns the innermost mount that has a path of the node.
func mountOf(mounts []config.Mount, file string) (found config.Mount, ok bool) {
	for _, m := range mounts {
		if subpath.Within(file, m.Node) && len(m.Node) >= len(found.Node) {
			found, ok = m, true
		}
	}
	return found, ok
}

// pathsIn returns the absolute paths in the settings that pass through to
// upstream's components, by setting.
func pathsIn(cfg config.Config) map[string][]string {
	paths := map[string][]string{}
	var add func(setting string, value any)
	add = func(setting string, value any) {
		switch value := value.(type) {
		case string:
			for _, word := range strings.FieldsFunc(value, func(r rune) bool { return strings.ContainsRune(",:=", r) }) {
				if filepath.IsAbs(word) {
					paths[setting] = append(paths[setting], filepath.Clean(word))
				}
			}
		case config.Flags:
			for name, text := range value {
				add(setting+"."+name, text)
			}
		case map[string]any:
			for name, field := range value {
				add(setting+"."+name, field)
			}
		case []any:
			for _, item := range value {
				add(setting, item)
			}
		}
	}
	add("apiServer.flags", cfg.APIServer.Flags)
	add("controllerManager.flags", cfg.ControllerManager.Flags)
	add("scheduler.flags", cfg.Scheduler.Flags)
	add("kubelet.flags", cfg.Kubelet.Flags)
	add("kubelet.config", cfg.Kubelet.Config)
	add("kubeProxy.config", cfg.KubeProxy.Config)
	return paths
}
