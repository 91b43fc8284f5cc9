package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"kelp/bench/gauge"
	"kelp/bench/harness"
	"kelp/test/testhost"
)

// lab is a cluster with a host and a user for each node. The first runs the
// control plane.
type lab struct {
	harness.Env
	users []*testhost.User
	token string
}

// addUser makes a host on which kelp has unpacked its programs, as it does once
// for each version.
func (l *lab) addUser(ctx context.Context) (*testhost.User, error) {
	user, err := l.AddUser(fmt.Sprint("node", len(l.users)+1), testhost.UserOptions{})
	if err != nil {
		return nil, err
	}
	l.users = append(l.users, user)
	_, err = user.Run(ctx, "kelp", "kubectl", "version", "--client")
	return user, err
}

func (l *lab) up(ctx context.Context) error {
	user, err := l.addUser(ctx)
	if err != nil {
		return err
	}
	l.token, err = user.Run(ctx, "sh", "-ec", `kelp up --advertise-address "$0" >&2; kelp token create`, user.Host.IPv4.String())
	return err
}

// join adds a node, and times kelp join, which ends when a pod can run there.
func (l *lab) join(ctx context.Context) (time.Duration, error) {
	user, err := l.addUser(ctx)
	if err != nil {
		return 0, err
	}
	if err := user.WriteFile("token", l.token, 0o600); err != nil {
		return 0, err
	}
	began := time.Now()
	_, err = user.Run(ctx, "kelp", "join", "--token-file", "token")
	return time.Since(began), err
}

// usage is what all of one node's processes take.
type usage struct {
	// memory is anonymous memory, in megabytes.
	memory float64
	// cpu is in percent of one core.
	cpu float64
}

// idle lets the cluster rest. It counts CPU time over the second half of the
// rest, and memory at its end.
func (l *lab) idle(ctx context.Context, rest time.Duration) ([]usage, error) {
	if err := harness.Sleep(ctx, rest/2); err != nil {
		return nil, err
	}
	processes, before := make([]gauge.Processes, len(l.users)), make([]time.Duration, len(l.users))
	for i, user := range l.users {
		var err error
		if processes[i], err = gauge.Of(user); err != nil {
			return nil, err
		}
		before[i] = processes[i].CPUTime()
	}
	began := time.Now()
	if err := harness.Sleep(ctx, rest/2); err != nil {
		return nil, err
	}
	nodes := make([]usage, len(l.users))
	for i, p := range processes {
		cpu := 100 * (p.CPUTime() - before[i]).Seconds() / time.Since(began).Seconds()
		nodes[i] = usage{p.Megabytes("Pss_Anon"), cpu}
	}
	return nodes, nil
}

// checkHealth keeps a node that has failed from passing for a small one.
func (l *lab) checkHealth(ctx context.Context) error {
	nodes, err := l.users[0].Run(ctx, "kelp", "kubectl", "get", "nodes")
	if err == nil && strings.Count(nodes, " Ready ") != len(l.users) {
		err = fmt.Errorf("not all %d nodes are ready:\n%s", len(l.users), nodes)
	}
	return err
}
