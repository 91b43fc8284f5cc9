package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
)

// suiteReport is what we read of Ginkgo's JSON report.
type suiteReport struct {
	SuiteDescription string
	SpecReports      []specReport
}

type specReport struct {
	ContainerHierarchyTexts []string
	LeafNodeText            string
	LeafNodeType            string
	LeafNodeLocation        struct{ FileName string }
	State                   string
	RunTime                 time.Duration
	Failure                 struct{ Message, ForwardedPanic string }

	CapturedGinkgoWriterOutput, CapturedStdOutErr string
}

func (s specReport) name() string {
	words := append(slices.Clone(s.ContainerHierarchyTexts), s.LeafNodeText)
	return strings.Join(slices.DeleteFunc(words, func(w string) bool { return w == "" }), " ")
}

// isTest tells a test from the suite's own set-up and reporting.
func (s specReport) isTest() bool { return s.LeafNodeType == "It" }

func (r suiteReport) listing() listing {
	l := listing{Description: r.SuiteDescription}
	for _, s := range r.SpecReports {
		if s.isTest() {
			l.Tests = append(l.Tests, test{s.name(), s.LeafNodeLocation.FileName})
		}
	}
	return l
}

// outcomes are the verdicts on the tests that ran to their end. Tests of one
// name count as one, which has passed only if all have.
func (r suiteReport) outcomes(kelp string) []outcome {
	var all []outcome
	for _, s := range r.SpecReports {
		why := s.Failure.Message + s.Failure.ForwardedPanic
		out := outcome{
			result: result{Name: s.name(), State: failed, Reason: abridge(why), Seconds: s.RunTime.Seconds(), Kelp: kelp},
			log:    fmt.Sprintf("%s\n\n%s\n\n%s%s", s.name(), why, s.CapturedGinkgoWriterOutput, s.CapturedStdOutErr),
		}
		switch {
		// A test that was not chosen, or not reached, is skipped with no reason.
		case !s.isTest(), s.State == "interrupted", s.State == "pending", s.State == "skipped" && why == "":
			continue
		case s.State == "passed", s.State == "skipped":
			out.State = state(s.State)
		}
		i := slices.IndexFunc(all, func(o outcome) bool { return o.Name == out.Name })
		if i < 0 {
			all = append(all, out)
		} else if all[i].State == passed || out.State == failed {
			all[i] = out
		}
	}
	return all
}

// abridge makes one short line of a message.
func abridge(message string) string {
	return fmt.Sprintf("%.300s", strings.Join(strings.Fields(message), " "))
}

// focus is the pattern with which Ginkgo runs just these tests.
func focus(description string, names []string) string {
	quoted := make([]string, len(names))
	for i, name := range names {
		quoted[i] = regexp.QuoteMeta(name)
	}
	return "^" + regexp.QuoteMeta(description) + " (?:" + strings.Join(quoted, "|") + ")$"
}
