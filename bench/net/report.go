package main

import (
	"fmt"
	"slices"
	"strings"

	"kelp/bench/gauge"
)

// report is a Markdown table for each route.
func (l *lab) report(all results) string {
	var b strings.Builder
	for _, c := range l.running {
		if version, _, _ := strings.Cut(c.version, "\n"); !strings.Contains(b.String(), version) {
			fmt.Fprintf(&b, "- %s\n", version)
		}
	}
	fmt.Fprintf(&b, "\nMedians of %d rounds of %s, with the least and the most.\n", l.rounds, l.length)
	var table route
	for _, t := range trials() {
		columns := slices.DeleteFunc(slices.Clone(l.running), func(c contender) bool {
			return !slices.ContainsFunc(trials(), func(other trial) bool { return other.route == t.route && l.includes(other, c) })
		})
		if !slices.ContainsFunc(columns, func(c contender) bool { return l.includes(t, c) }) {
			continue
		}
		if t.route != table {
			table = t.route
			fmt.Fprintf(&b, "\n### %s\n\n| |", table)
			for _, c := range columns {
				fmt.Fprintf(&b, " %s |", c.name)
			}
			fmt.Fprintf(&b, " kelp to best peer | kelp to host | direct to host |\n|---|%s\n", strings.Repeat("--:|", len(columns)+3))
		}
		for _, f := range t.figures {
			b.WriteString(l.row(f, columns, all))
		}
	}
	return b.String() + lossShares(all)
}

// row gives its ratios so that above 1 is better for kelp.
func (l *lab) row(f figure, columns []contender, all results) string {
	row, scores := "| "+f.name+" |", map[string]float64{}
	for _, c := range columns {
		samples, tried := all[cell{f.route, f.name, c.name}]
		if !tried {
			row += " |"
			continue
		} else if len(samples) == 0 {
			row += " failed |"
			continue
		}
		score := gauge.Median(samples)
		row += " " + gauge.Spread(samples)
		if failed := l.rounds - len(samples); failed > 0 {
			row += fmt.Sprintf(", %d failed", failed)
		}
		row += " |"
		if f.lowerIsBetter {
			score = 1 / score
		}
		if scores[c.name] = score; c.peer {
			scores["best"] = max(scores["best"], score)
		}
	}
	return row + ratio(scores["kelp"], scores["best"]) + ratio(scores["kelp"], scores["host"]) + ratio(scores[directName], scores["host"]) + "\n"
}

func ratio(a, b float64) string {
	if a == 0 || b == 0 {
		return " |"
	}
	return fmt.Sprintf(" %.2f |", a/b)
}
