package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"kelp/bench/gauge"
	"kelp/test/testhost"
)

const (
	// lossLengths is how many times longer a load runs with loss, since one
	// retransmission timeout takes 200 ms.
	lossLengths = 4
	// allSegments is a link's usual gso_max_segs.
	allSegments = 65535
)

// algorithm is a congestion control, and the load that uses it.
type algorithm struct{ name, load string }

// algorithms has Reno, which slows down at each loss, and BBR, which does not, if the
// machine allows it to every user.
var algorithms = sync.OnceValue(func() []algorithm {
	all := []algorithm{{"Reno", "receive"}}
	if allowed, _ := os.ReadFile("/proc/sys/net/ipv4/tcp_allowed_congestion_control"); slices.Contains(strings.Fields(string(allowed)), "bbr") {
		all = append(all, algorithm{"BBR", "receive-bbr"})
	}
	return all
})

var losses = []int{0, 1, 3}

func (a algorithm) figure(loss int) string {
	return fmt.Sprintf("%s with %d%% loss, MB/s", a.name, loss)
}

func lossTrials() (all []trial) {
	for _, a := range algorithms() {
		for _, loss := range losses {
			all = append(all, trial{route: withLoss, load: a.load, loss: loss, figures: []figure{
				{withLoss, a.figure(loss), false, func(o outcome, _ time.Duration) float64 { return float64(o.Count) / o.Elapsed.Seconds() / 1e6 }},
			}})
		}
	}
	return all
}

// setLink sets how many segments the hosts send as one packet, and the percentage
// of packets that they lose. Only with one are segments lost singly, as on a wire.
func (l *lab) setLink(ctx context.Context, segments, loss int) (err error) {
	for _, host := range []*testhost.Host{l.near.Host, l.far.Host} {
		_, linkErr := host.Root().Run(ctx, "ip", "link", "set", "eth0", "gso_max_segs", strconv.Itoa(segments))
		err = errors.Join(err, linkErr, host.SetLoss(loss))
	}
	return err
}

// lossShares is a table of how much of their speed the hosts and kelp keep under loss.
func lossShares(all results) (rows string) {
	for _, a := range algorithms() {
		for _, loss := range losses[1:] {
			kept := func(contender string) float64 {
				with, without := all[cell{withLoss, a.figure(loss), contender}], all[cell{withLoss, a.figure(0), contender}]
				if len(with) == 0 || len(without) == 0 {
					return 0
				}
				return 100 * gauge.Median(with) / gauge.Median(without)
			}
			if host, kelp := kept("host"), kept("kelp"); host > 0 && kelp > 0 {
				rows += fmt.Sprintf("| %s with %d%% loss | %.1f | %.1f |%s\n", a.name, loss, host, kelp, ratio(kelp, host))
			}
		}
	}
	if rows == "" {
		return ""
	}
	return "\n| Share of the speed that is kept, % | host | kelp | kelp to host |\n|---|--:|--:|--:|\n" + rows
}
