package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func TestShardsCoverEachTestOnce(t *testing.T) {
	names := strings.Fields("a b c d e f g")
	for total := 1; total < 10; total++ {
		var all []string
		for i := 1; i <= total; i++ {
			s, err := parseShard(fmt.Sprintf("%d/%d", i, total))
			if err != nil {
				t.Fatal(err)
			}
			all = append(all, s.of(names)...)
		}
		if slices.Sort(all); !slices.Equal(all, names) {
			t.Errorf("%d shards run %v", total, all)
		}
	}
	for _, bad := range []string{"", "1", "0/2", "3/2", "1/0", "-1/2", "1/2/3", "a/b"} {
		if _, err := parseShard(bad); err == nil {
			t.Errorf("the shard %q was accepted", bad)
		}
	}
}

func TestFocusMatchesOnlyTheNamedTests(t *testing.T) {
	re := regexp.MustCompile(focus("Suite (e2e)", []string{"[sig-a] x (y)", "z"}))
	for text, want := range map[string]bool{
		"Suite (e2e) [sig-a] x (y)": true, "Suite (e2e) z": true,
		"Suite (e2e) z too": false, "Suite (e2e) not z": false, "Suite (e2e) a x y": false,
	} {
		if re.MatchString(text) != want {
			t.Errorf("%q: want %v", text, want)
		}
	}
}

func TestOnlyATestThatEndedHasAnOutcome(t *testing.T) {
	var r suiteReport
	if err := json.Unmarshal([]byte(`{"SpecReports": [
		{"LeafNodeType": "BeforeSuite", "State": "passed"},
		{"LeafNodeType": "It", "ContainerHierarchyTexts": ["a", ""], "LeafNodeText": "good", "State": "passed"},
		{"LeafNodeType": "It", "LeafNodeText": "unchosen", "State": "skipped"},
		{"LeafNodeType": "It", "LeafNodeText": "cut", "State": "interrupted", "Failure": {"Message": "by the user"}},
		{"LeafNodeType": "It", "LeafNodeText": "unfit", "State": "skipped", "Failure": {"Message": "needs\n two nodes"}},
		{"LeafNodeType": "It", "LeafNodeText": "late", "State": "timedout", "Failure": {"Message": "timeout"}},
		{"LeafNodeType": "It", "LeafNodeText": "twin", "State": "passed"},
		{"LeafNodeType": "It", "LeafNodeText": "twin", "State": "panicked", "Failure": {"ForwardedPanic": "nil"}},
		{"LeafNodeType": "It", "LeafNodeText": "twin", "State": "passed"}
	]}`), &r); err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, o := range r.outcomes("v1") {
		got = append(got, fmt.Sprintf("%s:%s:%s", o.Name, o.State, o.Reason))
	}
	if want := []string{"a good:passed:", "unfit:skipped:needs two nodes", "late:failed:timeout", "twin:failed:nil"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestTheReportHidesNoFailure(t *testing.T) {
	s, where := store{root: t.TempDir()}, setting{e2e, subordinateIDs, 2, ""}
	var l listing
	for name, runs := range map[string][]state{
		"sound": {passed}, "flaky": {failed, passed}, "broken": {passed, failed}, "unfit": {skipped}, "unrun": nil,
	} {
		name += " [Conformance]"
		l.Tests = append(l.Tests, test{Name: name})
		for _, verdict := range runs {
			earlier, err := s.results(where)
			if err == nil {
				err = s.save(where, outcome{result: result{Name: name, State: verdict}}.after(earlier[name]), "log")
			}
			if err != nil {
				t.Fatal(err)
			}
		}
	}
	if err := s.saveListing(e2e, l); err != nil {
		t.Fatal(err)
	}
	var text strings.Builder
	if err := report(&text, s); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{
		`conformance. \| subordinate \| 2 \| 5 \| 2 \| 1 \| 2 \|`, `conformance. \| single \| 2 \| 5 \| 0 \| 0 \| 5 \|`,
		`Failed .*: broken`, `Passed after 1 failed .*: flaky`, `Skipped itself: unfit`,
	} {
		if !regexp.MustCompile(want).MatchString(text.String()) {
			t.Errorf("no %s in\n%s", want, &text)
		}
	}
}

func TestOnlyResumingCountsAnEarlierPass(t *testing.T) {
	root, where := t.TempDir(), setting{e2e, subordinateIDs, 2, ""}
	names := []string{"by an earlier build [Conformance]", "by this build [Conformance]", "never [Conformance]"}
	earlier, this := store{root: root, build: "earlier"}, store{root: root, build: "this"}
	if err := errors.Join(
		this.saveListing(e2e, listing{Tests: []test{{Name: names[0]}, {Name: names[1]}, {Name: names[2]}}}),
		earlier.save(where, result{Name: names[0], State: passed}, ""),
		this.save(where, result{Name: names[1], State: passed}, ""),
	); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		resume  bool
		pending []string
		row     string
	}{{false, names, "| 3 | 1 | 0 | 2 |"}, {true, names[2:], "| 3 | 2 | 0 | 1 |"}} {
		this.resume = c.resume
		var text strings.Builder
		results, err := this.results(where)
		if err := errors.Join(err, report(&text, this)); err != nil {
			t.Fatal(err)
		}
		if got := this.pending(where, names, results); !slices.Equal(got, c.pending) {
			t.Errorf("resume %v: runs %q, want %q", c.resume, got, c.pending)
		}
		if !strings.Contains(text.String(), c.row) {
			t.Errorf("resume %v: no %s in\n%s", c.resume, c.row, &text)
		}
	}
}

func TestATestThatAModeRulesOutNeverPassesThere(t *testing.T) {
	names := []string{"[sig-storage] HostPath should support r/w", "another"}
	results := map[string]result{names[0]: {State: passed}, names[1]: {State: passed}}
	for mode, want := range map[isolation]int{"": 2, "gvisor": 2, "gvisor-users": 1} {
		if pending := (store{}).pending(setting{isolation: mode}, names, results); len(pending) != want {
			t.Errorf("the mode %q runs %q", mode, pending)
		}
		if got := count(names, results, mode); got.passed != want || got.notRun() != len(names)-want {
			t.Errorf("the mode %q counts %+v", mode, got)
		}
	}
}

func TestTheSuitesAreOfKelpsKubernetes(t *testing.T) {
	version := func(file string) string {
		data, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		return regexp.MustCompile(`\tk8s.io/kubernetes v\S+`).FindString(string(data))
	}
	if ours, theirs := version("../../go.mod"), version("upstream/go.mod"); ours == "" || ours != theirs {
		t.Errorf("kelp has %q, and the suites %q", ours, theirs)
	}
}

func TestGatewayOutcomes(t *testing.T) {
	got := gatewayOutcomes(`=== RUN   TestConformance/Unfinished
--- FAIL: TestConformance (9.00s)
    --- PASS: TestConformance/Good (1.50s)
    --- FAIL: TestConformance/Bad (2.00s)
        --- PASS: TestConformance/Bad/part (0.00s)
`, "v1")
	if len(got) != 2 || got[0].result != (result{Name: "Good", State: passed, Seconds: 1.5, Kelp: "v1"}) || got[1].Name != "Bad" || got[1].State != failed {
		t.Errorf("got %+v", got)
	}
}
