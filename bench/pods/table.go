package main

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"kelp/bench/gauge"
)

// A table has a row for each kind of pod. The first is what the others are compared with.
type table []row

type row struct {
	name    string
	byImage map[string][]time.Duration
}

func (t *table) add(order []kind, name, image string, took time.Duration) {
	for _, k := range order[len(*t):] {
		*t = append(*t, row{k.name, map[string][]time.Duration{}})
	}
	r := (*t)[slices.IndexFunc(*t, func(r row) bool { return r.name == name })]
	r.byImage[image] = append(r.byImage[image], took)
}

func (t table) markdown(title string) string {
	var b strings.Builder
	fmt.Fprintf(&b, "\n| %s | small image | to runc | 500 MB image | to runc |\n|---|--:|--:|--:|--:|\n", title)
	for _, r := range t {
		fmt.Fprintf(&b, "| %s |", r.name)
		for _, image := range imageSet {
			all := r.byImage[image.Name]
			fmt.Fprintf(&b, " %d (%d–%d) | %.2f |", gauge.Median(all).Milliseconds(), slices.Min(all).Milliseconds(), slices.Max(all).Milliseconds(),
				gauge.Median(all).Seconds()/gauge.Median(t[0].byImage[image.Name]).Seconds())
		}
		b.WriteString("\n")
	}
	return b.String()
}
