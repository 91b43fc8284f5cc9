package main

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"

	"kelp/bench/gauge"
)

// A figure is a row of the table. Less is better in all.
type figure struct {
	Name string `json:"name"`
	Unit string `json:"unit"`
	// Label puts the figure in the chart.
	Label string `json:"label,omitempty"`
}

// report is a run's JSON: every sample, from which all else is worked out.
type report struct {
	Date    string `json:"date"`
	Command string `json:"command"`
	Kelp    string `json:"kelp"`
	CPU     string `json:"cpu"`
	Cores   int    `json:"cores"`
	Kernel  string `json:"kernel"`
	// OtherLoad is how many cores other work kept busy while the clusters idled.
	OtherLoad *float64 `json:"otherLoad,omitempty"`
	Rows      []*row   `json:"rows"`
}

type row struct {
	figure
	// Samples are by the stack's name.
	Samples map[string][]float64 `json:"samples"`
}

func newReport(command, kelp string) report {
	r := report{Date: time.Now().UTC().Format(time.DateOnly), Command: command, Kelp: kelp, Cores: runtime.NumCPU()}
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	r.Kernel, _, _ = strings.Cut(strings.TrimSpace(string(kernel)), "-")
	if proc, err := procfs.NewDefaultFS(); err == nil {
		if cpus, _ := proc.CPUInfo(); len(cpus) > 0 {
			r.CPU = cpus[0].ModelName
		}
	}
	return r
}

func (r *report) row(f figure) *row {
	if i := slices.IndexFunc(r.Rows, func(r *row) bool { return r.figure == f }); i >= 0 {
		return r.Rows[i]
	}
	r.Rows = append(r.Rows, &row{f, map[string][]float64{}})
	return r.Rows[len(r.Rows)-1]
}

func (r *report) add(f figure, stack string, sample float64) {
	all := r.row(f).Samples
	all[stack] = append(all[stack], float64(int64(sample*1000))/1000)
}

// ratio is kelp's median to the stock stack's, if both are there and above zero.
func (r *row) ratio() (_ float64, ok bool) {
	if len(r.Samples[kelpName]) == 0 || len(r.Samples[stockName]) == 0 {
		return 0, false
	}
	kelp, stock := gauge.Median(r.Samples[kelpName]), gauge.Median(r.Samples[stockName])
	return kelp / stock, kelp > 0 && stock > 0
}

func (r *report) markdown() string {
	var b strings.Builder
	fmt.Fprintf(&b, "From `%s` on %s, with kelp %s, %d cores (%s) and Linux %s.\n", r.Command, r.Date, r.Kelp, r.Cores, r.CPU, r.Kernel)
	if r.OtherLoad != nil {
		fmt.Fprintf(&b, "Other work kept %.1f cores busy while the clusters idled.\n", *r.OtherLoad)
	}
	b.WriteString("\n| | samples | kelp | stock | kelp to stock |\n|---|--:|--:|--:|--:|\n")
	for _, row := range r.Rows {
		fmt.Fprintf(&b, "| %s, %s | %d |", row.Name, row.Unit, max(len(row.Samples[kelpName]), len(row.Samples[stockName])))
		for _, name := range []string{kelpName, stockName} {
			if all := row.Samples[name]; len(all) > 1 {
				b.WriteString(" " + gauge.Spread(all))
			} else if len(all) == 1 {
				b.WriteString(" " + gauge.Number(all[0]))
			}
			b.WriteString(" |")
		}
		if ratio, ok := row.ratio(); ok {
			fmt.Fprintf(&b, " %.2f", ratio)
		}
		b.WriteString(" |\n")
	}
	return b.String()
}
