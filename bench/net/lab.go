package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"kelp/bench/gauge"
	"kelp/bench/harness"
	"kelp/bench/peers"
	"kelp/test/testhost"
)

// Workers that stand outside every contender.
const (
	remotePort = 5000 // on the other host
	localPort  = 5001 // on the contenders' host
)

// With the kernel's stock send buffers, pasta and slirp4netns take more from a
// sender than their socket holds, drop the rest, and wait out a retransmission
// timer. Large buffers make that rarer; one trial keeps the stock ones.
const (
	largeBuffers   = "net/ipv4/tcp_wmem=4096 16777216 16777216"
	stockBuffers   = "net/ipv4/tcp_wmem=4096 16384 4194304"
	receiveBuffers = "net/ipv4/tcp_rmem=4096 131072 6291456"
)

// lab is two hosts: near, with every contender, and far.
type lab struct {
	options
	harness.Env
	near, far       *testhost.User
	worker, peerBin string
	running         []contender
}

func (l *lab) build(ctx context.Context) (err error) {
	for name, user := range map[string]**testhost.User{"near": &l.near, "far": &l.far} {
		host, err := l.Network.AddHost(name)
		if err != nil {
			return err
		}
		// One contender's closed connections must not use up the ports of the next.
		if err := host.Sysctl("net/ipv4/tcp_max_tw_buckets=0", "net/ipv4/tcp_congestion_control="+congestion, largeBuffers, receiveBuffers); err != nil {
			return err
		}
		if *user, err = host.AddUser("bench", testhost.UserOptions{}); err != nil {
			return err
		}
	}
	if l.worker, err = l.Network.Install("/proc/self/exe", "netbench"); err != nil {
		return err
	}
	if l.peerBin, err = peers.Share(ctx, l.peers, l.Network); err != nil {
		return err
	}
	return errors.Join(l.near.Host.OfferTun(ctx), l.far.Host.OfferTun(ctx))
}

// start starts the workers and waits until each answers.
func (l *lab) start(ctx context.Context) error {
	if err := errors.Join(l.spawn(ctx, l.far, l.workerArgs(remotePort)...), l.spawn(ctx, l.near, l.workerArgs(localPort)...)); err != nil {
		return err
	}
	for _, c := range contenders {
		if !l.contenders.MatchString(c.name) || !l.needs(c) {
			continue
		}
		fmt.Fprintln(os.Stderr, "starting", c.name)
		err := c.start(ctx, l, &c)
		if err == nil {
			err = await(ctx, func() error {
				target := cmp.Or(c.farPod, netip.AddrPortFrom(loopback, c.port))
				_, err := l.ask(ctx, l.published(c), job{Load: "exchange", Target: target, Length: time.Millisecond})
				return err
			})
		}
		if err != nil {
			return fmt.Errorf("start %s: %w", c.name, err)
		}
		l.running = append(l.running, c)
	}
	return l.inheritPriority()
}

// needs reports whether c has a part in what is to be measured.
func (l *lab) needs(c contender) bool {
	return !c.peer || slices.ContainsFunc(trials(), func(t trial) bool { return l.includes(t, c) })
}

func (l *lab) includes(t trial, c contender) bool {
	if c.name == directName && strings.HasPrefix(t.load, "udp") {
		return false
	}
	return slices.Contains(c.routes, t.route) && l.only.MatchString(string(t.route)+": "+t.figures[0].name)
}

var loopback = netip.MustParseAddr("127.0.0.1")

// workerArgs put each worker in a session of its own, as a pod's is.
func (l *lab) workerArgs(port uint16) []string {
	return []string{"setsid", "--wait", l.worker, workerWord, strconv.Itoa(int(port))}
}

// spawn starts a program that ends with the lab.
func (l *lab) spawn(ctx context.Context, user *testhost.User, args ...string) error {
	cmd := user.Command(ctx, args[0], args[1:]...)
	var log bytes.Buffer
	cmd.Stderr = &log
	if err := cmd.Start(); err != nil {
		return err
	}
	go func() {
		var exit *exec.ExitError
		if errors.As(cmd.Wait(), &exit) && exit.Exited() {
			fmt.Fprintf(os.Stderr, "%s: %v\n%s", args[0], exit, &log)
		}
	}()
	return nil
}

// inheritPriority extends this process's nice value to the lab's sessions,
// between which the scheduler would otherwise ignore it.
func (l *lab) inheritPriority() error {
	nice, err := exec.Command("nice").Output()
	if _, missing := os.Stat("/proc/self/autogroup"); err != nil || missing != nil {
		return err
	}
	for _, user := range []*testhost.User{l.near, l.far} {
		processes, err := user.Processes()
		if err != nil {
			return err
		}
		for _, p := range processes {
			// A process may have ended since it was listed.
			_ = os.WriteFile(user.Host.ProcDir(p.PID)+"/autogroup", nice, 0)
		}
	}
	return nil
}

func await(ctx context.Context, try func() error) error {
	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(100 * time.Millisecond) {
		if err := try(); err == nil || ctx.Err() != nil || time.Now().After(deadline) {
			return err
		}
	}
}

func (l *lab) remote() netip.AddrPort { return netip.AddrPortFrom(l.far.Host.IPv4, remotePort) }

func (l *lab) published(c contender) netip.AddrPort {
	return netip.AddrPortFrom(l.near.Host.IPv4, c.port)
}

// ask has the worker at address do a job.
func (l *lab) ask(ctx context.Context, address netip.AddrPort, j job) (o outcome, err error) {
	conn, err := l.far.Dial(ctx, "tcp", address.String())
	if err != nil {
		return o, err
	}
	defer conn.Close()
	request, err := json.Marshal(j)
	if err = errors.Join(err, conn.SetDeadline(time.Now().Add(j.Length+30*time.Second))); err != nil {
		return o, err
	}
	if _, err := conn.Write(append([]byte{forJob}, request...)); err != nil {
		return o, err
	}
	if err := json.NewDecoder(conn).Decode(&o); err != nil {
		return o, err
	}
	if o.Error != "" {
		return o, errors.New(o.Error)
	}
	return o, nil
}

// processes finds the processes that have one of words in their arguments.
func (l *lab) processes(words ...string) (gauge.Processes, error) {
	near, nearErr := gauge.Of(l.near, words...)
	far, farErr := gauge.Of(l.far, words...)
	return append(near, far...), errors.Join(nearErr, farErr)
}
