// Package harness is the frame of each benchmark's command: the flags that all
// have, a network of test hosts, and the exit status. Making the hosts needs root;
// everything that is measured runs there as an ordinary user.
package harness

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"syscall"
	"time"

	"kelp/test/testhost"
)

// Env is what a benchmark runs in.
type Env struct {
	// Kelp is the path of the program to measure.
	Kelp    string
	Network *testhost.Network
}

// Main parses the flags, which the caller has defined, runs the benchmark, and
// exits. Every flag that is a count or a duration must be above zero.
func Main(benchmark func(context.Context, Env) error) {
	kelp := flag.String("kelp", "bin/kelp", "the kelp `program`")
	flag.Parse()
	Exit(run(*kelp, benchmark))
}

// Exit ends the command, with a failure if there is an error.
func Exit(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

func run(kelp string, benchmark func(context.Context, Env) error) error {
	if err := checkFlags(flag.CommandLine); err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	network, err := testhost.NewNetwork(testhost.Options{})
	if err != nil {
		return err
	}
	err = benchmark(ctx, Env{kelp, network})
	return errors.Join(err, network.Close())
}

func checkFlags(flags *flag.FlagSet) (err error) {
	if flags.NArg() > 0 {
		return fmt.Errorf("%q is not a flag; -help lists them", flags.Arg(0))
	}
	flags.Visit(func(f *flag.Flag) {
		positive := true
		if getter, ok := f.Value.(flag.Getter); ok {
			switch value := getter.Get().(type) {
			case int:
				positive = value > 0
			case time.Duration:
				positive = value > 0
			}
		}
		if !positive {
			err = errors.Join(err, fmt.Errorf("-%s is %s, and must be above zero", f.Name, f.Value))
		}
	})
	return err
}

// PatternFlag defines a flag for a regular expression, which by default matches everything.
func PatternFlag(name, usage string) *regexp.Regexp {
	pattern := regexp.MustCompile("")
	flag.TextVar(pattern, name, pattern, usage)
	return pattern
}

// AddUser makes a host with one user, who has e.Kelp as the command kelp.
func (e Env) AddUser(hostname string, options testhost.UserOptions) (*testhost.User, error) {
	host, err := e.Network.AddHost(hostname)
	if err != nil {
		return nil, err
	}
	user, err := host.AddUser("ann", options)
	if err != nil {
		return nil, err
	}
	return user, user.Install(e.Kelp, "kelp")
}

// Sleep fails if ctx ends first.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(d):
		return nil
	}
}
