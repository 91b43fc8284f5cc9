package transit

import (
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/nftables/expr"

	"kelp/internal/contract/addrs"
	"kelp/internal/sys/netns"
	"kelp/test/testns"
)

func TestMain(m *testing.M) {
	testns.Enter()
	m.Run()
}

func newNamespace(t *testing.T) *netns.Thread {
	thread, err := netns.New()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(thread.Close)
	return thread
}

func TestTheTrialNamesOnlyWhatIsMissing(t *testing.T) {
	if err := newNamespace(t).Do(TryNodeFeatures); err != nil {
		t.Fatal(err)
	}
	defer func(all []feature) { nodeFeatures = all }(nodeFeatures)
	// The kernel gives the same error for a missing set as for a missing module.
	nodeFeatures = append(slices.Clip(nodeFeatures), feature{"nft_absent", terms{&expr.Numgen{Register: 1, Modulus: 2, Type: 1}, &expr.Lookup{SourceRegister: 1, SetName: "absent"}}})
	if err := newNamespace(t).Do(TryNodeFeatures); err == nil || !strings.HasSuffix(err.Error(), "modprobe -a nft_absent") {
		t.Errorf("got %v", err)
	}
}

// ipv6.disable_ipv6=1 gives each new namespace this setting.
func TestANodeWhoseLinksGetNoIPv6(t *testing.T) {
	node, prefix := newNamespace(t), netip.MustParsePrefix
	if has, err := HasIPv6(node.Namespace()); !has || err != nil {
		t.Fatalf("an ordinary namespace: got %v, %v", has, err)
	}
	if err := node.Do(func() error { return os.WriteFile("/proc/sys/net/ipv6/conf/all/disable_ipv6", []byte("1"), 0) }); err != nil {
		t.Fatal(err)
	}
	spec := Spec{Addresses: addrs.Plan{
		IPv4: addrs.Family{Pods: prefix("10.1.0.0/16"), Services: prefix("10.2.0.0/16"), Nodes: prefix("10.3.0.0/24")},
		IPv6: addrs.Family{Pods: prefix("fd01::/56"), Services: prefix("fd02::/112"), Nodes: prefix("fd03::/64")},
	}}
	var err error
	if spec.IPv6, err = HasIPv6(node.Namespace()); err != nil {
		t.Fatal(err)
	}
	gateway, err := New(spec, node.Namespace())
	if err != nil {
		t.Fatal(err)
	}
	gateway.Close()
}
