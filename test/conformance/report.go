package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
)

// tally sorts a suite's tests by their results.
type tally struct {
	passed, missing int
	// retried are those of the passed that had failed before.
	retried, failed, skipped []result
	// leftOut are the tests that cannot run in the mode of isolation.
	leftOut []result
	// builds are the versions of kelp that gave the results.
	builds []string
}

func count(names []string, results map[string]result, mode isolation) tally {
	var t tally
	for _, name := range names {
		if cause := mode.rulesOut(name); cause != "" {
			t.leftOut = append(t.leftOut, result{Name: name, Reason: cause})
			continue
		}
		r := results[name]
		switch r.State {
		case passed:
			t.passed++
			if r.Failures > 0 {
				t.retried = append(t.retried, r)
			}
		case failed:
			t.failed = append(t.failed, r)
		case skipped:
			t.skipped = append(t.skipped, r)
		default:
			t.missing++
			continue
		}
		if !slices.Contains(t.builds, r.Kelp) {
			t.builds = append(t.builds, r.Kelp)
		}
	}
	return t
}

func (t tally) notRun() int { return t.missing + len(t.skipped) + len(t.leftOut) }

// explain names the tests that did not pass at once, as a Markdown list.
func (t tally) explain(w io.Writer) {
	var b strings.Builder
	for _, r := range t.failed {
		fmt.Fprintf(&b, "- Failed (%s.log): %s\n  %s\n", fileName(r.Name), r.Name, r.Reason)
	}
	for _, r := range t.skipped {
		fmt.Fprintf(&b, "- Skipped itself: %s\n  %s\n", r.Name, r.Reason)
	}
	for _, r := range t.leftOut {
		fmt.Fprintf(&b, "- Left out: %s\n  %s\n", r.Name, r.Reason)
	}
	for _, r := range t.retried {
		fmt.Fprintf(&b, "- Passed after %d failed (%s.log): %s\n", r.Failures, fileName(r.Name), r.Name)
	}
	fmt.Fprintf(&b, "\nTested: %s\n", strings.Join(t.builds, ", "))
	_, _ = io.WriteString(w, b.String()) // the exit code still tells
}

// reportedNodes is the largest cluster for which the report looks for results.
const reportedNodes = 9

// report prints a table of the results that count, and what is behind each row. A suite
// has a row for its usual cluster, and one for any other that was run.
func report(w io.Writer, s store) error {
	var table, details strings.Builder
	table.WriteString("| Suite | IDs | Nodes | Tests | Passed | Failed | Not run |\n|---|---|--:|--:|--:|--:|--:|\n")
	for _, su := range suites {
		if su.name == sliceSuite {
			continue
		}
		listed, err := s.listing(su.program)
		if errors.Is(err, os.ErrNotExist) {
			fmt.Fprintf(&table, "| `%s` | | | | 0 | 0 | all |\n", su.name)
			continue
		} else if err != nil {
			return err
		}
		names := su.choose(listed.Tests)
		for _, where := range settingsOf(su) {
			results, err := s.results(where)
			if err != nil {
				return err
			}
			t := count(names, results, where.isolation)
			if len(t.builds) == 0 && (where.nodes != su.nodes || where.isolation != "") {
				continue
			}
			name := "`" + su.name + "`"
			if where.isolation != "" {
				name += " in `" + string(where.isolation) + "`"
			}
			fmt.Fprintf(&table, "| %s | %s | %d | %d | %d | %d | %d |\n", name, where.ids, where.nodes, len(names), t.passed, len(t.failed), t.notRun())
			if len(t.builds) > 0 {
				fmt.Fprintf(&details, "\n## %s, in %s\n\n", su.name, s.dir(where))
				t.explain(&details)
			}
		}
	}
	_, err := io.WriteString(w, table.String()+details.String())
	return err
}

// settingsOf lists the settings that a suite may have results for.
func settingsOf(su suite) (all []setting) {
	for _, mode := range append([]isolation{""}, isolations()...) {
		for _, ids := range []idMode{subordinateIDs, singleID} {
			for nodes := reportedNodes; nodes > 0; nodes-- {
				all = append(all, setting{su.program, ids, nodes, mode})
			}
		}
	}
	return all
}
