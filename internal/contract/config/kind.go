package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

const kindAPIVersion = "kind.x-k8s.io/v1alpha4"

// kindCluster is kind's config file. A field of type any has no meaning for kelp.
type kindCluster struct {
	APIVersion    string            `json:"apiVersion"`
	Kind          string            `json:"kind"`
	Name          string            `json:"name"`
	Nodes         []kindNode        `json:"nodes"`
	Networking    kindNetworking    `json:"networking"`
	FeatureGates  map[string]bool   `json:"featureGates"`
	RuntimeConfig map[string]string `json:"runtimeConfig"`
	kindPatches
	ContainerdConfigPatches         any `json:"containerdConfigPatches"`
	ContainerdConfigPatchesJSON6902 any `json:"containerdConfigPatchesJSON6902"`
}

type kindPatches struct {
	KubeadmConfigPatches         []string `json:"kubeadmConfigPatches"`
	KubeadmConfigPatchesJSON6902 any      `json:"kubeadmConfigPatchesJSON6902"`
}

type kindNode struct {
	Role        string            `json:"role"`
	Image       any               `json:"image"`
	Labels      map[string]string `json:"labels"`
	ExtraMounts []struct {
		ContainerPath  string `json:"containerPath"`
		HostPath       string `json:"hostPath"`
		ReadOnly       bool   `json:"readOnly"`
		SELinuxRelabel bool   `json:"selinuxRelabel"`
		Propagation    string `json:"propagation"`
	} `json:"extraMounts"`
	ExtraPortMappings []kindPort `json:"extraPortMappings"`
	kindPatches
}

type kindPort struct {
	ContainerPort uint16     `json:"containerPort"`
	HostPort      int32      `json:"hostPort"`
	ListenAddress netip.Addr `json:"listenAddress"`
	Protocol      string     `json:"protocol"`
}

type kindNetworking struct {
	IPFamily          string     `json:"ipFamily"`
	APIServerPort     int32      `json:"apiServerPort"`
	APIServerAddress  netip.Addr `json:"apiServerAddress"`
	PodSubnet         string     `json:"podSubnet"`
	ServiceSubnet     string     `json:"serviceSubnet"`
	DisableDefaultCNI bool       `json:"disableDefaultCNI"`
	KubeProxyMode     string     `json:"kubeProxyMode"`
	DNSSearch         any        `json:"dnsSearch"`
}

// FromKind reports whether the file was kind's. The notes then name each of its fields
// that is not carried over as it is.
func (c *Config) FromKind() (notes []string, ok bool) { return c.kindNotes, c.kindNotes != nil }

func isKind(root *yaml.Node) bool {
	for i := 0; root.Kind == yaml.MappingNode && i+1 < len(root.Content); i += 2 {
		if root.Content[i].Value == "apiVersion" {
			return root.Content[i+1].Value == kindAPIVersion
		}
	}
	return false
}

// A translation is one file of kind's on its way to a Config.
type translation struct {
	Config
	file  string
	lines map[string]int
	notes []string
	errs  []error
	// sources has the field of kind's from which each of kelp's came, where their paths differ.
	sources map[string]string
}

func (t *translation) note(path, format string, args ...any) {
	t.notes = append(t.notes, fmt.Sprintf("%s: %s %s", place(t.file, path, t.lines), path, fmt.Sprintf(format, args...)))
}

// ignore names a field, if it is set, with what kelp does instead.
func (t *translation) ignore(set bool, path, instead string) {
	if set {
		t.note(path, "is ignored: %s", instead)
	}
}

func (t *translation) failf(path, format string, args ...any) {
	t.errs = append(t.errs, fieldErrorf(path, format, args...))
}

func fromKind(tree any, d *decoder, file string) (Config, error) {
	var k kindCluster
	t := &translation{file: file, lines: d.lines, sources: map[string]string{}}
	err := errors.Join(d.errs...)
	if err == nil {
		err = convert(tree, &k)
	}
	if err == nil {
		t.cluster(k)
		err = cmp.Or(errors.Join(t.errs...), t.inKindsWords(t.Validate()))
	}
	if err != nil {
		return Config{}, locate(err, file, d.lines)
	}
	t.kindNotes = append([]string{}, t.notes...)
	return t.Config, nil
}

// inKindsWords gives each error the path of the field that the user wrote.
func (t *translation) inKindsWords(err error) error {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		for _, e := range joined.Unwrap() {
			_ = t.inKindsWords(e) // It changes e itself.
		}
	} else if field, ok := errors.AsType[*FieldError](err); ok {
		for own, source := range t.sources {
			if field.Path == own || strings.HasPrefix(field.Path, own+".") {
				field.Path = source
				break
			}
		}
	}
	return err
}

func (t *translation) cluster(k kindCluster) {
	if k.Kind != "Cluster" {
		t.failf("kind", "the only kind is Cluster, not %q", k.Kind)
	}
	t.ignore(k.Name != "", "name", "--name names a cluster")
	t.FeatureGates = k.FeatureGates
	var apis []string
	for _, api := range slices.Sorted(maps.Keys(k.RuntimeConfig)) {
		apis = append(apis, api+"="+k.RuntimeConfig[api])
	}
	if apis != nil {
		t.APIServer.Flags = Flags{"runtime-config": strings.Join(apis, ",")}
	}
	const mirrors = "images.registries in kelp's own file sets mirrors, and --registry runs a local registry"
	t.ignore(k.ContainerdConfigPatches != nil, "containerdConfigPatches", mirrors)
	t.ignore(k.ContainerdConfigPatchesJSON6902 != nil, "containerdConfigPatchesJSON6902", mirrors)
	t.networking(k.Networking)
	t.nodes(k)
}

func (t *translation) networking(n kindNetworking) {
	switch n.IPFamily {
	case "", "ipv4":
	case "dual":
		t.Network.DualStack = true
	case "ipv6":
		t.Network.DualStack = true
		t.note("networking.ipFamily", "becomes dual: a kelp cluster always has IPv4 too")
	default:
		t.failf("networking.ipFamily", "%q is not one of ipv4, ipv6 and dual", n.IPFamily)
	}
	t.ranges("podSubnet", n.PodSubnet, &t.Network.PodCIDR, &t.Network.IPv6.PodCIDR)
	t.ranges("serviceSubnet", n.ServiceSubnet, &t.Network.ServiceCIDR, &t.Network.IPv6.ServiceCIDR)
	if n.APIServerPort < -1 || n.APIServerPort > 65535 {
		t.failf("networking.apiServerPort", "%d is not a port", n.APIServerPort)
	}
	t.APIServer.Port = uint16(max(n.APIServerPort, 0))
	t.ignore(n.APIServerAddress.IsValid() && !n.APIServerAddress.IsLoopback(), "networking.apiServerAddress", "the API listens on loopback, and --advertise-address opens it to other hosts")
	t.ignore(n.DisableDefaultCNI, "networking.disableDefaultCNI", "pods always use kelp's network, which enforces NetworkPolicy")
	t.ignore(n.KubeProxyMode != "" && n.KubeProxyMode != "nftables", "networking.kubeProxyMode", "kube-proxy always runs, with nftables")
	t.ignore(n.DNSSearch != nil, "networking.dnsSearch", "nodes have the host's search domains")
}

func (t *translation) ranges(field, text string, v4, v6 *netip.Prefix) {
	own := strings.TrimSuffix(field, "Subnet") + "CIDR"
	field = "networking." + field
	t.sources["network."+own], t.sources["network.ipv6."+own] = field, field
	for part := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || r == ' ' }) {
		if prefix, err := netip.ParsePrefix(part); err != nil {
			t.failf(field, "%q is not a CIDR range such as 10.244.0.0/16", part)
		} else if prefix.Addr().Is4() {
			*v4 = prefix
		} else {
			*v6 = prefix
		}
	}
}

func (t *translation) nodes(k kindCluster) {
	if len(k.Nodes) == 0 {
		k.Nodes = []kindNode{{}}
	}
	first := slices.IndexFunc(k.Nodes, func(n kindNode) bool { return n.Role != "worker" })
	if first < 0 {
		t.failf("nodes", "none has the role control-plane")
		return
	}
	everyNode := t.patches("", k.kindPatches)
	// kelp's first node is the one with the control plane.
	order := []int{first}
	for i := range k.Nodes {
		if i != first {
			order = append(order, i)
		}
	}
	for own, i := range order {
		node, path := k.Nodes[i], fmt.Sprintf("nodes[%d]", i)
		if !slices.Contains([]string{"", "control-plane", "worker"}, node.Role) {
			t.failf(path+".role", "%q is neither control-plane nor worker", node.Role)
		} else if i != first && node.Role != "worker" {
			t.note(path+".role", "becomes worker: one host runs one control plane")
		}
		t.ignore(node.Image != nil, path+".image", "kelp runs the Kubernetes that is built in")
		settings := NodeSettings{Labels: node.Labels}
		for _, patch := range append(slices.Clip(everyNode), t.patches(path+".", node.kindPatches)...) {
			patch.applyTo(&settings, i == first)
		}
		t.sources[fmt.Sprintf("nodes[%d].labels", own)] = path + ".labels"
		t.Nodes = Nodes{own + 1, append(t.Nodes.Each, settings)}
		t.mounts(path, node, len(k.Nodes) > 1)
		for j, port := range node.ExtraPortMappings {
			t.port(fmt.Sprintf("%s.extraPortMappings[%d]", path, j), port)
		}
	}
}

func (t *translation) mounts(nodePath string, node kindNode, severalNodes bool) {
	dir, _ := os.Getwd() // As in kind, a relative path starts there, and not at the file.
	for i, given := range node.ExtraMounts {
		path := fmt.Sprintf("%s.extraMounts[%d]", nodePath, i)
		if given.HostPath == "" || given.ContainerPath == "" {
			t.failf(path, "needs a hostPath and a containerPath")
			continue
		}
		t.ignore(given.SELinuxRelabel, path+".selinuxRelabel", "kelp changes no label")
		t.ignore(given.Propagation != "" && given.Propagation != "None", path+".propagation", "mounts do not pass between the host and a node")
		m := Mount{Host: given.HostPath, Node: given.ContainerPath, ReadOnly: given.ReadOnly}.Resolve(dir, "")
		if slices.Contains(t.Mounts, m) {
			continue
		} else if severalNodes {
			t.note(path, "applies to every node: the nodes of one host have the same mounts")
		}
		t.sources[fmt.Sprintf("mounts[%d]", len(t.Mounts))] = path
		t.Mounts = append(t.Mounts, m)
	}
}

func (t *translation) port(path string, p kindPort) {
	m := PortMapping{Port: p.ContainerPort, HostPort: uint16(p.HostPort), Protocol: cmp.Or(strings.ToUpper(p.Protocol), "TCP")}
	switch {
	case p.HostPort < -1 || p.HostPort > 65535:
		t.failf(path+".hostPort", "%d is not a port", p.HostPort)
	case m.Protocol == "SCTP":
		t.ignore(true, path, "kelp publishes only TCP and UDP")
		return
	case p.HostPort <= 0:
		t.note(path+".hostPort", "is not picked at random: the port opens on the host as %d", p.ContainerPort)
	case slices.ContainsFunc(t.Network.PortMappings, func(o PortMapping) bool { return o.Port == m.Port && o.Protocol == m.Protocol }):
		t.ignore(true, path, "a port has one number on the host, for all nodes")
		return
	default:
		t.sources[fmt.Sprintf("network.portMappings[%d]", len(t.Network.PortMappings))] = path
		t.Network.PortMappings = append(t.Network.PortMappings, m)
	}
	// kelp has one address for all ports, so one port's would open every Service.
	t.ignore(p.ListenAddress.IsValid() && !p.ListenAddress.IsLoopback(), path+".listenAddress", "ports open on loopback, and --publish-address opens all of them on another address")
}
