package testhost

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// faults are what a host drops as it arrives, so that senders get no hint.
type faults struct {
	lossPercent int
	cutOff      []*Host
}

// SetLoss makes the host lose this share of the TCP and UDP packets it receives.
func (h *Host) SetLoss(percent int) error {
	return h.changeFaults(func(f *faults) { f.lossPercent = percent })
}

// Partition silently drops all that a and b send each other, until Heal.
func Partition(a, b *Host) error {
	return errors.Join(
		a.changeFaults(func(f *faults) { f.cutOff = append(f.cutOff, b) }),
		b.changeFaults(func(f *faults) { f.cutOff = append(f.cutOff, a) }),
	)
}

// Heal ends the partition between a and b.
func Heal(a, b *Host) error {
	rejoin := func(f *faults) {
		f.cutOff = slices.DeleteFunc(f.cutOff, func(h *Host) bool { return h == a || h == b })
	}
	return errors.Join(a.changeFaults(rejoin), b.changeFaults(rejoin))
}

func (h *Host) changeFaults(change func(*faults)) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	change(&h.faults)
	return h.init.feed(h.faults.ruleset(), "nft", "-f", "-")
}

func (f faults) ruleset() string {
	rules := []string{
		`iifname != "eth0" accept`,
		// Failed neighbour discovery would tell the sender.
		"icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept",
	}
	for _, h := range f.cutOff {
		rules = append(rules, fmt.Sprintf("ip saddr %s drop", h.IPv4), fmt.Sprintf("ip6 saddr %s drop", h.IPv6))
	}
	if f.lossPercent > 0 {
		rules = append(rules, fmt.Sprintf("meta l4proto { tcp, udp } numgen random mod 100 <= %d drop", f.lossPercent-1))
	}
	return "table inet faults\ndelete table inet faults\ntable inet faults {\nchain arrive {\n" +
		"type filter hook prerouting priority raw\n" + strings.Join(rules, "\n") + "\n}\n}\n"
}
