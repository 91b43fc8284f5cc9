package transit

import (
	"errors"
	"fmt"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// A feature is a part of nftables that kube-proxy or the node's own rules use.
type feature struct {
	modules string
	rule    terms
}

var nodeFeatures = []feature{
	{"nft_ct", established},
	{"nft_fib_inet nft_fib_ipv4", terms{&expr.Fib{Register: 1, FlagDADDR: true, ResultADDRTYPE: true}}},
	{"nft_numgen", terms{&expr.Numgen{Register: 1, Modulus: 2, Type: unix.NFT_NG_RANDOM}}},
	{"nft_reject_inet nft_reject_ipv4", reset},
	{"nft_chain_nat nft_masq", terms{&expr.Masq{}}},
	{"nft_chain_nat nft_nat", terms{
		&expr.Immediate{Register: 1, Data: []byte{192, 0, 2, 1}},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1},
	}},
}

// TryNodeFeatures names the modules that a node needs and the kernel lacks. It
// leaves rules in the caller's namespace, which must be one to throw away.
func TryNodeFeatures() error {
	var lacking []string
	var causes []error
	// One transaction is quick. Only if it fails are the features tried one by one.
	if tryFeatures(nodeFeatures...) != nil {
		for _, f := range nodeFeatures {
			if err := tryFeatures(f); err != nil {
				lacking, causes = append(lacking, f.modules), append(causes, err)
			}
		}
	}
	if _, err := netlink.ConntrackTableList(netlink.ConntrackExpectTable, unix.AF_INET); err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		lacking, causes = append(lacking, "nf_conntrack_netlink"), append(causes, err)
	}
	if len(lacking) > 0 {
		return fmt.Errorf("the kernel lacks parts of netfilter that Services need (%w); ask an admin to run: modprobe -a %s", causes[0], strings.Join(lacking, " "))
	}
	return nil
}

func tryFeatures(features ...feature) error {
	conn := &nftables.Conn{}
	// kube-proxy's tables are for one IP version, and kelp's for both.
	for _, family := range []nftables.TableFamily{nftables.TableFamilyIPv4, nftables.TableFamilyINet} {
		table := conn.AddTable(&nftables.Table{Name: "trial", Family: family})
		// A chain that no hook leads to may hold any rule.
		chain := conn.AddChain(&nftables.Chain{Name: "trial", Table: table})
		for _, f := range features {
			if strings.HasPrefix(f.modules, "nft_chain_nat") {
				conn.AddChain(&nftables.Chain{Name: "nat", Table: table, Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookOutput, Priority: nftables.ChainPriorityNATDest})
			}
			conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: f.rule})
		}
	}
	return conn.Flush()
}
