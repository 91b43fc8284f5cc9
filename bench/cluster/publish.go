package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"html"
	"os"
	"path/filepath"
	"strings"

	"kelp/bench/gauge"
)

// The files in docs that hold a run, and the lines around its table.
const (
	dataFile, chartFile, pageFile = "benchmark.json", "benchmark.svg", "benchmarks.md"
	tableBegin, tableEnd          = "<!-- make bench-docs: begin -->\n", "<!-- make bench-docs: end -->\n"
)

// published returns, by name, what the files in docs are for the run at path.
func published(path, docs string) (map[string]string, error) {
	data, dataErr := os.ReadFile(path)
	page, err := os.ReadFile(filepath.Join(docs, pageFile))
	if err := errors.Join(dataErr, err); err != nil {
		return nil, err
	}
	var r report
	if err := json.Unmarshal(data, &r); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	chart, err := r.chart()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	before, rest, _ := strings.Cut(string(page), tableBegin)
	_, after, found := strings.Cut(rest, tableEnd)
	if !found {
		return nil, fmt.Errorf("%s lacks the lines %q and %q", pageFile, tableBegin, tableEnd)
	}
	return map[string]string{dataFile: string(data), chartFile: chart, pageFile: before + tableBegin + r.markdown() + tableEnd + after}, nil
}

func publish(path, docs string) error {
	files, err := published(path, docs)
	for name, content := range files {
		err = errors.Join(err, os.WriteFile(filepath.Join(docs, name), []byte(content), 0o644))
	}
	return err
}

// chart is an SVG with a pair of bars for each labelled figure, each pair to its own scale.
func (r *report) chart() (string, error) {
	const width, left, longest, top, pitch, thickness = 720, 200, 440, 52, 44, 15
	colours := map[string]string{kelpName: "#1a7f5a", stockName: "#9aa4ae"}
	var bars strings.Builder
	y := top
	for _, row := range r.Rows {
		if row.Label == "" {
			continue
		}
		if _, ok := row.ratio(); !ok {
			return "", fmt.Errorf("%q was not measured for both stacks", row.Name)
		}
		fmt.Fprintf(&bars, `<text x="%d" y="%d" text-anchor="end">%s</text>`+"\n", left-12, y+thickness+5, html.EscapeString(row.Label))
		most := max(gauge.Median(row.Samples[kelpName]), gauge.Median(row.Samples[stockName]))
		for i, name := range []string{kelpName, stockName} {
			median, y := gauge.Median(row.Samples[name]), y+i*(thickness+1)
			length := longest * median / most
			fmt.Fprintf(&bars, `<rect x="%d" y="%d" width="%.0f" height="%d" fill="%s"/><text x="%.0f" y="%d" font-size="12">%s %s</text>`+"\n",
				left, y, length, thickness, colours[name], left+length+6, y+thickness-3, gauge.Number(median), html.EscapeString(row.Unit))
		}
		y += pitch
	}
	if y == top {
		return "", errors.New("it has no figure for the chart")
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" font-family="sans-serif" font-size="14" fill="#1f2328">
<title>kelp against the stock stack; shorter is better</title>
<rect width="%[1]d" height="%[2]d" rx="6" fill="#fff"/>
<rect x="200" y="17" width="14" height="14" fill="%[3]s"/><text x="220" y="29">kelp</text>
<rect x="270" y="17" width="14" height="14" fill="%[4]s"/><text x="290" y="29">the same versions, stock, under RootlessKit</text>
%[5]s<text x="200" y="%[6]d" font-size="12" fill="#59636e">Medians on %[7]d cores. Shorter is better.</text>
</svg>
`, width, y+22, colours[kelpName], colours[stockName], &bars, y+8, r.Cores), nil
}
