package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// MaxNodes bounds Config.Nodes. Other hosts can join until the pod range is used up.
const MaxNodes = 32

// Nodes is a number in a file, or a list.
type Nodes struct {
	Count int
	// Each is empty, or has Count entries.
	Each []NodeSettings
}

// NodeSettings are what a Node object gets.
type NodeSettings struct {
	// Labels are added to the Node. A worker that joins from another host gets them once,
	// as it joins, and may not have most labels under kubernetes.io or k8s.io.
	Labels map[string]string `json:"labels,omitempty"`
	// Taints keep pods off the Node unless they tolerate them. A worker that joins from
	// another host gets them once, as it joins.
	Taints []Taint `json:"taints,omitempty"`
}

// Taint is one of a Node's taints.
type Taint struct {
	// Key names the taint, as a label's key does.
	Key string `json:"key"`
	// Value is what a toleration may compare.
	Value string `json:"value,omitempty"`
	// Effect is what happens to a pod that does not tolerate the taint.
	Effect string `json:"effect" enum:"NoSchedule PreferNoSchedule NoExecute"`
}

// IsZero is true where the file says nothing.
func (n Nodes) IsZero() bool { return n.Count == 0 }

// MarshalJSON implements json.Marshaler.
func (n Nodes) MarshalJSON() ([]byte, error) {
	if len(n.Each) > 0 {
		return json.Marshal(n.Each)
	}
	return json.Marshal(n.Count)
}

// UnmarshalJSON implements json.Unmarshaler.
func (n *Nodes) UnmarshalJSON(data []byte) error {
	if *n = (Nodes{}); data[0] != '[' {
		return json.Unmarshal(data, &n.Count)
	}
	err := json.Unmarshal(data, &n.Each)
	n.Count = len(n.Each)
	return err
}

// Resized returns so many nodes, of which the first keep their settings.
func (n Nodes) Resized(count int) Nodes {
	if len(n.Each) == 0 {
		return Nodes{Count: count}
	}
	each := make([]NodeSettings, count)
	copy(each, n.Each)
	return Nodes{count, each}
}

// SettingsOf returns those of this host's node with an index, from 0.
func (c *Config) SettingsOf(index int) NodeSettings {
	if index >= len(c.Nodes.Each) {
		return c.NodeSettings
	}
	own := c.Nodes.Each[index]
	all := NodeSettings{Labels: Flags(c.Labels).With(own.Labels)}
	all.Taints = append(slices.DeleteFunc(slices.Clone(c.Taints), func(t Taint) bool { return slices.ContainsFunc(own.Taints, t.Same) }), own.Taints...)
	return all
}

// Same reports whether a Node can have only one of the two.
func (t Taint) Same(other Taint) bool { return t.Key == other.Key && t.Effect == other.Effect }

// HasLabelsOrTaints reports whether there is any.
func (s NodeSettings) HasLabelsOrTaints() bool { return len(s.Labels)+len(s.Taints) > 0 }

func (c *Config) validateNodes() error {
	errs := []error{validateNode("", c.NodeSettings)}
	if c.Nodes.Count < 0 || c.Nodes.Count > MaxNodes {
		return fieldErrorf("nodes", "%d is not from 1 to %d", c.Nodes.Count, MaxNodes)
	}
	for i, node := range c.Nodes.Each {
		errs = append(errs, validateNode(fmt.Sprintf("nodes[%d].", i), node))
	}
	if a := c.AdvertiseAddress; a.IsValid() && (a.Zone() != "" || a.Is4In6() || (!a.IsGlobalUnicast() && a.String() != "127.0.0.1")) {
		errs = append(errs, fieldErrorf("advertiseAddress", "%s is not an address at which other hosts can reach this one; give one of the host's own, or 127.0.0.1 for nodes on this host alone", a))
	}
	return errors.Join(errs...)
}

// These are Kubernetes' rules.
var (
	isLabelValue  = pattern(`^([A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?)?$`)
	isLabelPrefix = pattern(`^[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*$`)
)

func checkLabel(path, key, value string) error {
	const form = "up to 63 letters, digits and inner dots, hyphens and underscores"
	prefix, name, prefixed := strings.Cut(key, "/")
	if !prefixed {
		name = key
	}
	if name == "" || !isLabelValue(name) || prefixed && (len(prefix) > 253 || !isLabelPrefix(prefix)) {
		return fieldErrorf(path, "the key %q must be %s, after an optional DNS name and a slash", key, form)
	} else if !isLabelValue(value) {
		return fieldErrorf(path, "the value %q must be %s", value, form)
	}
	return nil
}

// ownLabels are set by the kubelet or by kelp, which would undo any other value.
var ownLabels = []string{"kubernetes.io/hostname", "kubernetes.io/os", "kubernetes.io/arch", "kubernetes.io/running-in-user-namespace"}

const maxLabels = 256

func validateNode(prefix string, s NodeSettings) error {
	if len(s.Labels) > maxLabels {
		return tooMany(prefix+"labels", len(s.Labels), maxLabels)
	} else if len(s.Taints) > maxLabels {
		return tooMany(prefix+"taints", len(s.Taints), maxLabels)
	}
	var errs []error
	for _, key := range slices.Sorted(maps.Keys(s.Labels)) {
		path := prefix + "labels." + key
		if errs = append(errs, checkLabel(path, key, s.Labels[key])); slices.Contains(ownLabels, key) {
			errs = append(errs, fieldErrorf(path, "the node sets this label itself"))
		}
	}
	for i, t := range s.Taints {
		path := fmt.Sprintf("%staints[%d]", prefix, i)
		errs = append(errs, checkLabel(path, t.Key, t.Value))
		if !slices.Contains([]string{"NoSchedule", "PreferNoSchedule", "NoExecute"}, t.Effect) {
			errs = append(errs, fieldErrorf(path+".effect", "%q is not one of NoSchedule, PreferNoSchedule and NoExecute", t.Effect))
		} else if slices.ContainsFunc(s.Taints[:i], t.Same) {
			errs = append(errs, fieldErrorf(path, "%s is listed twice with the effect %s", t.Key, t.Effect))
		}
	}
	return errors.Join(errs...)
}

func (c *Config) validateManifests() error {
	if i := slices.Index(c.Manifests, ""); i >= 0 {
		return fieldErrorf(fmt.Sprintf("manifests[%d]", i), "want the path of a file or a folder")
	}
	return nil
}
