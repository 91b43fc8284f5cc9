package main

import (
	"fmt"
	"strings"

	"kelp/bench/gauge"
)

// A row is the cluster at one size.
type row struct {
	// joins are the seconds that each join since the last row took.
	joins []float64
	nodes []usage
}

func (r row) workers(figure func(usage) float64) (samples []float64) {
	for _, u := range r.nodes[1:] {
		samples = append(samples, figure(u))
	}
	return samples
}

func memory(u usage) float64 { return u.memory }
func cpu(u usage) float64    { return u.cpu }

// markdown compares each row's joins with the first row's.
func markdown(rows []row) string {
	var b strings.Builder
	b.WriteString("| Nodes | Join, s | to first row | Worker, MB | idle CPU, % | First node, MB | idle CPU, % |\n")
	b.WriteString("|" + strings.Repeat("--:|", 7) + "\n")
	for _, r := range rows {
		first := r.nodes[0]
		fmt.Fprintf(&b, "| %d | %s | %.2f | %.0f | %.1f | %.0f | %.1f |\n", len(r.nodes),
			gauge.Spread(r.joins), gauge.Median(r.joins)/gauge.Median(rows[0].joins),
			gauge.Median(r.workers(memory)), gauge.Median(r.workers(cpu)), first.memory, first.cpu)
	}
	return b.String()
}
