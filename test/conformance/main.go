// Conformance runs upstream's own test suites against bin/kelp, which an
// ordinary user starts on a test host. It keeps each test's result, so that a
// run can be split into shards, and resumed on request. `make conformance`
// builds what it needs; docs/conformance.md has the options.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"
)

type options struct {
	// kelp is the file under test, programs the folder with upstream's programs,
	// and kubernetes that of the module k8s.io/kubernetes.
	kelp, programs, kubernetes string
	results                    string

	suite     suite
	ids       idMode
	isolation isolation
	nodes     int
	procs     int
	shard     shard
	run, skip *regexp.Regexp
	resume    bool
	report    bool
}

func main() {
	o := parseFlags()
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	if err := run(ctx, o); err != nil {
		fmt.Fprintln(os.Stderr, "conformance:", err)
		os.Exit(1)
	}
}

func parseFlags() options {
	o := options{suite: suites[0], ids: subordinateIDs, shard: shard{1, 1}, run: regexp.MustCompile(""), skip: regexp.MustCompile("^$")}
	flag.StringVar(&o.kelp, "kelp", "bin/kelp", "the `program` to test")
	flag.StringVar(&o.programs, "programs", "build/conformance", "the `folder` with upstream's programs")
	flag.StringVar(&o.kubernetes, "kubernetes", "", "the `folder` of the module k8s.io/kubernetes")
	flag.StringVar(&o.results, "results", "", "the `folder` for results; by default one in the user's cache")
	flag.Func("suite", "the `name` of the suite (default conformance)", func(s string) (err error) { o.suite, err = findSuite(s); return })
	flag.Func("ids", "the user's IDs: subordinate (default) or single", func(s string) (err error) { o.ids, err = parseIDMode(s); return })
	flag.Func("isolation", "force each pod into this `mode`: users, gvisor, annotated or gvisor-users", func(s string) (err error) { o.isolation, err = parseIsolation(s); return })
	flag.Func("shard", "run only part `I/N` of the suite", func(s string) (err error) { o.shard, err = parseShard(s); return })
	flag.Func("run", "run only the tests that match this `pattern`", func(s string) (err error) { o.run, err = regexp.Compile(s); return })
	flag.Func("skip", "leave out the tests that match this `pattern`", func(s string) (err error) { o.skip, err = regexp.Compile(s); return })
	flag.IntVar(&o.nodes, "nodes", 0, "how many nodes; by default the suite's choice")
	flag.IntVar(&o.procs, "procs", 0, "how many tests run at once; by default the suite's choice")
	flag.BoolVar(&o.resume, "resume", false, "count the results of every build, and run only the tests that have not passed")
	flag.BoolVar(&o.report, "report", false, "run nothing, and print the results so far")
	flag.Parse()
	if o.kubernetes == "" || o.nodes < 0 || o.procs < 0 || flag.NArg() > 0 || (o.isolation != "" && o.suite.program != e2e) {
		flag.Usage()
		os.Exit(2)
	}
	if o.nodes == 0 {
		o.nodes = o.suite.nodes
	}
	if o.procs == 0 {
		o.procs = o.suite.procs
	}
	return o
}

func run(ctx context.Context, o options) (err error) {
	if o.results == "" {
		cache, err := os.UserCacheDir()
		if err != nil {
			return err
		}
		// The module's folder is named for its version.
		o.results = filepath.Join(cache, "kelp", "conformance", filepath.Base(o.kubernetes))
	}
	build, err := buildID(o.kelp)
	if err != nil {
		return err
	}
	s := store{root: o.results, build: build, resume: o.resume}
	if o.report {
		return report(os.Stdout, s)
	}

	b, err := newTestbed(ctx, o)
	if b != nil {
		defer func() { err = errors.Join(err, b.Close()) }()
	}
	if err != nil {
		return err
	}
	listed, err := s.listing(o.suite.program)
	if errors.Is(err, os.ErrNotExist) {
		if listed, err = b.list(ctx); err == nil {
			err = s.saveListing(o.suite.program, listed)
		}
	}
	if err != nil {
		return err
	}
	names := o.suite.choose(listed.Tests)
	if o.suite.name == sliceSuite && len(names) != len(sliceNames) {
		return fmt.Errorf("upstream has only %d of the %d tests in slice.txt", len(names), len(sliceNames))
	}
	chosen := o.shard.of(slices.DeleteFunc(names, func(name string) bool { return !o.run.MatchString(name) || o.skip.MatchString(name) }))
	if len(chosen) == 0 {
		return fmt.Errorf("the suite %s has no such test", o.suite.name)
	}

	where := setting{o.suite.program, o.ids, o.nodes, o.isolation}
	results, err := s.results(where)
	if err != nil {
		return err
	}
	todo := s.pending(where, chosen, results)
	fmt.Printf("Running %d of %d tests. Results and logs: %s\n", len(todo), len(chosen), s.dir(where))
	// A test that is not reached now must not count by an earlier pass.
	earlier := maps.Clone(results)
	for _, name := range todo {
		delete(results, name)
	}
	var runErr error
	if len(todo) > 0 {
		var outcomes []outcome
		outcomes, runErr = b.test(ctx, listed.Description, todo)
		for _, out := range outcomes {
			results[out.Name] = out.after(earlier[out.Name])
			runErr = errors.Join(runErr, s.save(where, results[out.Name], out.log))
		}
		runErr = errors.Join(runErr, s.saveLog(where, "kelp", b.logs()))
	}
	t := count(chosen, results, o.isolation)
	t.explain(os.Stdout)
	fmt.Printf("%s: %d passed, %d failed, %d not run\n", o.suite.name, t.passed, len(t.failed), t.notRun())
	if t.passed == 0 || t.passed+len(t.leftOut) < len(chosen) {
		return errors.Join(runErr, errors.New("not every test passed"))
	}
	return runErr
}
