package cni

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/plugins/plugins/ipam/host-local/backend/allocator"
	"github.com/containernetworking/plugins/plugins/ipam/host-local/backend/disk"
	"go4.org/netipx"
)

// gateway is the node's address on every pod's link.
func gateway(slice netip.Prefix) netip.Addr { return slice.Addr().Next() }

func (s State) leases() (*disk.Store, error) { return disk.New("leases", string(s)) }

// unsearched keeps the allocator from reading every lease, under its lock, to
// see whether the pod has one. The pod's record says that at once.
type unsearched struct{ *disk.Store }

func (unsearched) GetByID(string, string) []net.IP { return nil }

// allocate reserves one address of each slice. The allocator goes round the
// slice, so a freed address is the last to be used again.
func (s State) allocate(slices []netip.Prefix, id, ifName string) ([]netip.Addr, error) {
	store, err := s.leases()
	if err != nil {
		return nil, err
	}
	defer store.Close()
	var addrs []netip.Addr
	for i, slice := range slices {
		ranges := allocator.RangeSet{{Subnet: types.IPNet(*netipx.PrefixIPNet(slice)), Gateway: gateway(slice).AsSlice()}}
		if err := ranges.Canonicalize(); err != nil {
			return nil, err
		}
		lease, err := allocator.NewIPAllocator(&ranges, unsearched{store}, i).Get(id, ifName, nil)
		if err != nil {
			return nil, fmt.Errorf("allocate a pod address: %w", err)
		}
		addrs = append(addrs, toAddr(lease.Address.IP))
	}
	return addrs, nil
}

func (s State) release(id, ifName string) error {
	store, err := s.leases()
	if err != nil {
		return err
	}
	defer store.Close()
	if err := store.Lock(); err != nil {
		return err
	}
	return store.ReleaseByID(id, ifName)
}
