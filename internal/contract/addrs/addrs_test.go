package addrs

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func prefixes(texts ...string) []netip.Prefix {
	var list []netip.Prefix
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

// Stored objects refer to these addresses, so they may never change.
func TestFixedAddresses(t *testing.T) {
	p, err := Choose(Plan{IPv6: Family{Pods: netip.MustParsePrefix("fd01::/56")}}, nil)
	if err != nil {
		t.Fatal(err)
	}
	f := p.IPv4
	for got, want := range map[interface{ String() string }]string{
		f.Gateway(): "10.97.0.1", f.Host(): "10.97.0.2", f.Client(): "10.97.0.3", f.DNS(): "10.97.0.4",
		f.Node(0): "10.97.0.10", f.Node(250): "10.97.1.4", f.APIService(): "10.96.0.1", f.DNSService(): "10.96.0.10",
		f.PodSlice(0): "10.244.0.0/24", f.PodSlice(255): "10.244.255.0/24", p.IPv6.PodSlice(3): "fd01:0:0:3::/64",
	} {
		if got.String() != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestChosenRangesAreApartAndClearOfTheHost(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 100 {
		var host []netip.Prefix
		for range random.IntN(30) {
			first := []byte{10, 10, 172, 100}[random.IntN(4)]
			second := []byte{244, 96, 97, 128, byte(random.IntN(256))}[random.IntN(5)]
			host = append(host, netip.PrefixFrom(netip.AddrFrom4([4]byte{first, second, 0, 0}), 9+random.IntN(16)).Masked())
		}
		p, err := Choose(Plan{}, host)
		ranges := p.Ranges()
		if err != nil || len(ranges) != 6 {
			t.Fatalf("host %v: %v, %v", host, ranges, err)
		}
		for i, r := range ranges {
			if r != r.Masked() || slices.ContainsFunc(slices.Concat(host, ranges[:i]), r.Overlaps) {
				t.Fatalf("host %v: %s overlaps, in %v", host, r, ranges)
			}
		}
	}
}

func TestChooseOnCrowdedHosts(t *testing.T) {
	wanted := Plan{IPv4: Family{Services: netip.MustParsePrefix("10.244.0.0/20")}}
	p, err := Choose(wanted, prefixes("fd00::/8"))
	if err != nil || p.IPv4.Services != wanted.IPv4.Services || p.IPv4.Pods.Overlaps(p.IPv4.Services) || p.IPv6.Pods.Overlaps(p.IPv6.Nodes) {
		t.Errorf("got %+v, %v", p, err)
	}
	_, err = Choose(Plan{}, prefixes("10.0.0.0/8", "172.16.0.0/12", "100.64.0.0/10", "198.18.0.0/15", "192.168.0.0/16"))
	if err == nil || !strings.Contains(err.Error(), "network.podCIDR") {
		t.Errorf("with no range free: %v", err)
	}
}
