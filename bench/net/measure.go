package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"
)

// route is who opens the connection, and to where.
type route string

const (
	outgoing     route = "Connections that a pod opens"
	fromNetwork  route = "Published ports, from another host"
	fromLoopback route = "Published ports, from loopback"
	betweenPods  route = "Between pods on two hosts"
	withLoss     route = "Between pods, with loss"
)

// figure is a row of the report.
type figure struct {
	route         route
	name          string
	lowerIsBetter bool
	value         func(o outcome, cpu time.Duration) float64
}

// trial is a load, and the figures that it gives.
type trial struct {
	route   route
	load    string
	figures []figure
	// stock is set to run with the stock send buffers.
	stock bool
	// loss is the percentage of packets that each host loses on the route withLoss.
	loss int
}

func trials() []trial {
	perSecond := func(o outcome) float64 { return float64(o.Count) / o.Elapsed.Seconds() }
	stream := func(r route, load, name string) trial {
		return trial{route: r, load: load, figures: []figure{
			{r, name + ", Gbit/s", false, func(o outcome, _ time.Duration) float64 { return perSecond(o) * 8 / 1e9 }},
			{r, name + ", CPU ms/GB", true, func(o outcome, cpu time.Duration) float64 { return cpu.Seconds() * 1e12 / float64(o.Count) }},
		}}
	}
	thousands := func(r route, load, name string) trial {
		return trial{route: r, load: load, figures: []figure{{r, name + ", 1000/s", false, func(o outcome, _ time.Duration) float64 { return perSecond(o) / 1e3 }}}}
	}
	latency := func(r route) trial {
		return trial{route: r, load: "exchange", figures: []figure{{r, "Round trip, µs", true, func(o outcome, _ time.Duration) float64 { return 1e6 / perSecond(o) }}}}
	}
	stock := stream(outgoing, "send", "TCP send with stock buffers")
	stock.stock, stock.figures = true, stock.figures[:1]
	all := []trial{stock}
	for _, r := range []route{outgoing, fromNetwork} {
		all = append(all, stream(r, "send", "TCP send"), stream(r, "receive", "TCP receive"),
			thousands(r, "udp-send", "UDP send"), thousands(r, "udp-receive", "UDP receive"),
			latency(r), thousands(r, "connect", "Connections"))
	}
	all = append(all, stream(fromLoopback, "send", "TCP send"), stream(fromLoopback, "receive", "TCP receive"),
		stream(betweenPods, "send", "TCP"), thousands(betweenPods, "udp-send", "UDP"), latency(betweenPods), thousands(betweenPods, "connect", "Connections"))
	return append(all, lossTrials()...)
}

// cell names the samples of one figure for one contender.
type cell struct {
	route             route
	figure, contender string
}

// results have no samples for a measurement that failed.
type results map[cell][]float64

// measure runs every contender in each round, each time in another order, so
// that a change in the machine's load falls on all alike.
func (l *lab) measure(ctx context.Context) (results, error) {
	all := results{}
	for round := range l.rounds {
		fmt.Fprintf(os.Stderr, "round %d of %d\n", round+1, l.rounds)
		for _, t := range trials() {
			for i := range l.running {
				c := l.running[(i+round)%len(l.running)]
				if !l.includes(t, c) {
					continue
				}
				o, cpu, err := l.try(ctx, t, c)
				if ctx.Err() != nil {
					return nil, ctx.Err()
				} else if err != nil {
					fmt.Fprintf(os.Stderr, "%s, %s, %s: %v\n", t.route, t.load, c.name, err)
				}
				for _, f := range t.figures {
					if key := (cell{t.route, f.name, c.name}); err == nil {
						all[key] = append(all[key], f.value(o, cpu))
					} else {
						all[key] = slices.Clip(all[key])
					}
				}
			}
		}
	}
	return all, nil
}

// try also returns the CPU time of the sender, the receiver and the helper.
func (l *lab) try(ctx context.Context, t trial, c contender) (_ outcome, _ time.Duration, err error) {
	client, target, length := l.published(c), l.remote(), l.length
	switch t.route {
	case fromNetwork:
		client, target = target, client
	case fromLoopback:
		client, target = netip.AddrPortFrom(l.near.Host.IPv4, localPort), netip.AddrPortFrom(loopback, c.port)
	case betweenPods:
		target = c.farPod
	case withLoss:
		if target = c.farPod; t.loss > 0 {
			length *= lossLengths
		}
		defer func() { err = errors.Join(err, l.setLink(ctx, allSegments, 0)) }()
		if err := l.setLink(ctx, 1, t.loss); err != nil {
			return outcome{}, 0, err
		}
	}
	buffers := largeBuffers
	if t.stock {
		buffers = stockBuffers
	}
	processes, err := l.processes(append([]string{"netbench"}, c.helpers...)...)
	if err = errors.Join(err, l.near.Host.Sysctl(buffers)); err != nil {
		return outcome{}, 0, err
	}
	// kelp takes a busy pod's session back to the usual weight, and nothing does that to the peers'.
	if c.name == "kelp" {
		if err := l.inheritPriority(); err != nil {
			return outcome{}, 0, err
		}
	}
	time.Sleep(20 * time.Millisecond) // The last load's queues run dry.
	before := processes.CPUTime()
	o, err := l.ask(ctx, client, job{Load: t.load, Target: target, Length: length})
	if err == nil && o.Count == 0 {
		err = errors.New("nothing arrived")
	}
	return o, processes.CPUTime() - before, err
}
