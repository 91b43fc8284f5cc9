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
	name string
	// byImage has the samples, in milliseconds.
	byImage map[string][]float64
}

func (t *table) add(order []kind, name, image string, took time.Duration) {
	for _, k := range order[len(*t):] {
		*t = append(*t, row{k.name, map[string][]float64{}})
	}
	r := (*t)[slices.IndexFunc(*t, func(r row) bool { return r.name == name })]
	r.byImage[image] = append(r.byImage[image], 1000*took.Seconds())
}

func (t table) markdown(title string) string {
	var b strings.Builder
	fmt.Fprintf(&b, "\n| %s | small image | to runc | 500 MB image | to runc |\n|---|--:|--:|--:|--:|\n", title)
	for _, r := range t {
		fmt.Fprintf(&b, "| %s |", r.name)
		for _, image := range imageSet {
			all := r.byImage[image.Name]
			fmt.Fprintf(&b, " %s | %.2f |", gauge.Spread(all), gauge.Median(all)/gauge.Median(t[0].byImage[image.Name]))
		}
		b.WriteString("\n")
	}
	return b.String()
}
