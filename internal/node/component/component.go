// Package component lets several Kubernetes components share one process.
package component

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/spf13/pflag"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	"k8s.io/apimachinery/pkg/util/json"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	cliflag "k8s.io/component-base/cli/flag"
	"k8s.io/component-base/logs"
	logsapi "k8s.io/component-base/logs/api/v1"
	_ "k8s.io/component-base/logs/json/register"          // --logging-format=json
	_ "k8s.io/component-base/metrics/prometheus/clientgo" // the clients' metrics
	_ "k8s.io/component-base/metrics/prometheus/version"  // kubernetes_build_info
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/textlogger"
	strictjson "sigs.k8s.io/json"

	"kelp/internal/contract/config"
)

// Prepare sets what all components of a process share. Call it first.
func Prepare(gates map[string]bool) error {
	// Each component applies its logging options, and a second time is an error.
	logsapi.ReapplyHandling = logsapi.ReapplyHandlingIgnoreUnchanged
	logs.InitLogs()
	ResetLogger()
	rememberWatchErrors()
	all := maps.Clone(defaultGates)
	maps.Copy(all, gates)
	if err := utilfeature.DefaultMutableFeatureGate.SetFromMap(all); err != nil {
		return fmt.Errorf("featureGates: %w", err)
	}
	return nil
}

// ResetLogger gives klog a plain logger, until a component applies its options.
// It must never have none: a goroutine that logs just as the first is set would
// crash the process.
func ResetLogger() { klog.SetLogger(textlogger.NewLogger(textlogger.NewConfig())) }

// defaultGates differ from upstream's defaults.
var defaultGates = map[string]bool{
	// It lets a pod have both hostNetwork and its own user namespace.
	"UserNamespacesHostNetworkSupport": true,
}

// FlagSet joins a component's groups of flags.
func FlagSet(groups cliflag.NamedFlagSets) *pflag.FlagSet {
	set := pflag.NewFlagSet("", pflag.ContinueOnError)
	set.SetNormalizeFunc(cliflag.WordSepNormalizeFunc)
	for _, group := range groups.FlagSets {
		set.AddFlagSet(group)
	}
	return set
}

// SetFlags sets flags in set. Errors name the config's section.
func SetFlags(set *pflag.FlagSet, section string, flags config.Flags) error {
	set.SetOutput(io.Discard)
	for _, name := range slices.Sorted(maps.Keys(flags)) {
		if set.Lookup(name) == nil {
			return fmt.Errorf("%s.flags.%s: Kubernetes has no such flag", section, name)
		}
		if err := set.Set(name, flags[name]); err != nil {
			return fmt.Errorf("%s.flags.%s: %w", section, name, err)
		}
	}
	return nil
}

// Patch lays a user's drop-in over one of upstream's configuration types, as a
// JSON merge patch. Unlike upstream, it refuses unknown fields.
func Patch[T any](base *T, section string, dropIn map[string]any) (*T, error) {
	if len(dropIn) == 0 {
		return base, nil
	}
	original, err := json.Marshal(base)
	if err != nil {
		return nil, err
	}
	patch, err := json.Marshal(dropIn)
	if err != nil {
		return nil, err
	}
	merged, err := jsonpatch.MergePatch(original, patch)
	if err != nil {
		return nil, fmt.Errorf("%s.config: %w", section, err)
	}
	var patched T
	strict, err := strictjson.UnmarshalStrict(merged, &patched)
	if err = errors.Join(append(strict, err)...); err != nil {
		return nil, fmt.Errorf("%s.config: %w", section, err)
	}
	return &patched, nil
}
