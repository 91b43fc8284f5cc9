package main

import (
	_ "embed"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// program is one of upstream's test programs, by its file's name.
type program string

const (
	e2e     program = "e2e.test"
	e2eNode program = "e2e_node.test"
	critest program = "critest.test"
	gateway program = "gateway.test"
)

// inNode reports whether the program needs the node's sockets, files or network.
func (p program) inNode() bool { return p != e2e }

// test is one of a program's tests, and the source file that declares it.
type test struct{ Name, File string }

func (t test) has(words ...string) bool {
	return slices.ContainsFunc(words, func(w string) bool { return strings.Contains(t.Name, w) })
}

// suite is a choice of one program's tests, and the cluster that they need.
type suite struct {
	name    string
	program program
	wants   func(test) bool
	// nodes and procs are defaults for the flags of those names.
	nodes, procs int
	// blocks is how many pods with a user namespace the user's grant holds.
	// With none, it is the usual grant of 65536 IDs.
	blocks int
}

//go:embed slice.txt
var sliceFile string

var sliceNames = strings.Split(strings.TrimSpace(sliceFile), "\n")

// sliceSuite has no row in the report, since its tests are in other suites.
const sliceSuite = "slice"

// widerSuite has the tests that any cluster should be able to run, beyond conformance.
const widerSuite = "wider"

var suites = []suite{
	{name: "conformance", program: e2e, nodes: 2, procs: 12, wants: func(t test) bool { return t.has("[Conformance]") }},
	{name: "node", program: e2e, nodes: 2, procs: 12, blocks: 32, wants: nodeConformance},
	{name: "userns", program: e2e, nodes: 2, procs: 4, blocks: 32, wants: func(t test) bool { return t.has("UserNamespaces") }},
	{name: "netpol", program: e2e, nodes: 2, procs: 3, wants: func(t test) bool {
		return t.has("[sig-network] Netpol") && !t.has("[Feature:Windows]")
	}},
	{name: widerSuite, program: e2e, nodes: 2, procs: 12, blocks: 32, wants: func(t test) bool {
		return !t.has("[Conformance]", "[NodeConformance]", "[Serial]", "[Disruptive]", "[Slow]", "[Flaky]", "[Feature:", "[Alpha]",
			"[Driver:", "CSI Mock", "[sig-windows]", "[sig-cloud-provider")
	}},
	// The rest of this program's tests are also e2e.test's.
	{name: "kubelet", program: e2eNode, nodes: 1, procs: 8, blocks: 32, wants: func(t test) bool {
		return nodeConformance(t) && strings.Contains(t.File, "/e2e_node/")
	}},
	{name: "cri", program: critest, nodes: 1, procs: 4, blocks: 32, wants: func(t test) bool { return !t.has("benchmark") }},
	{name: "gateway", program: gateway, nodes: 1, procs: 4, wants: func(test) bool { return true }},
	{name: sliceSuite, program: e2e, nodes: 2, procs: 4, wants: func(t test) bool {
		return slices.Contains(sliceNames, t.Name)
	}},
}

// nodeConformance is the choice of KEP-2033.
func nodeConformance(t test) bool {
	return t.has("[NodeConformance]") && !t.has("[Environment:NotInUserNS]", "[Slow]")
}

func findSuite(name string) (suite, error) {
	var names []string
	for _, s := range suites {
		if s.name == name {
			return s, nil
		}
		names = append(names, s.name)
	}
	return suite{}, fmt.Errorf("the suites are %s", strings.Join(names, ", "))
}

// choose returns the names of the suite's tests, sorted.
func (s suite) choose(tests []test) []string {
	var names []string
	for _, t := range tests {
		if s.wants(t) {
			names = append(names, t.Name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// idMode is whether the user has subordinate IDs.
type idMode string

const (
	subordinateIDs idMode = "subordinate"
	singleID       idMode = "single"
)

func parseIDMode(s string) (idMode, error) {
	if m := idMode(s); m == subordinateIDs || m == singleID {
		return m, nil
	}
	return "", fmt.Errorf("want %s or %s", subordinateIDs, singleID)
}

// shard is one of total parts, numbered from 1.
type shard struct{ index, total int }

func parseShard(text string) (shard, error) {
	i, n, _ := strings.Cut(text, "/")
	index, err1 := strconv.Atoi(i)
	total, err2 := strconv.Atoi(n)
	if err1 != nil || err2 != nil || index < 1 || index > total {
		return shard{}, errors.New("want I/N with I from 1 to N, such as 2/4")
	}
	return shard{index, total}, nil
}

// of deals the names out in turn, since neighbours take about equally long.
func (s shard) of(names []string) []string {
	var part []string
	for i, name := range names {
		if i%s.total == s.index-1 {
			part = append(part, name)
		}
	}
	return part
}
