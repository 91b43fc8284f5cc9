// Command mpi runs Open MPI's ping-pong and allreduce across two test hosts: on the
// bare hosts, in pods with direct sockets, and in ordinary pods. docs/benchmarks.md has the method.
package main

import (
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"kelp/bench/gauge"
	"kelp/bench/harness"
	"kelp/test/images"
	"kelp/test/testhost"
)

var (
	//go:embed loads.py
	loads string

	rounds = flag.Int("rounds", 7, "runs for each figure")
	length = flag.Duration("length", 300*time.Millisecond, "length of one measurement")
)

const (
	python = "/usr/bin/python3"
	script = "/tmp/bench/loads.py"
	image  = "bench.test/mpi:1"
	config = "apiVersion: kelp/v1\nnetwork: {directSockets: true, allowUnsealedSockets: true}\nmounts: [{host: /tmp/bench, node: /mnt/bench, readOnly: true}]\n"
	pod    = `{apiVersion: v1, kind: Pod, metadata: {name: %s-%s, annotations: {kelp/direct-sockets: "%v"}}, spec: {nodeName: %[2]s,
  containers: [{name: mpi, image: "` + image + `", command: [` + python + `, ` + script + `, daemon], volumeMounts: [{name: bench, mountPath: /tmp/bench}]}],
  volumes: [{name: bench, hostPath: {path: /mnt/bench}}]}}
---
`
)

// A place is where the two ranks run. The first is started with the words of enter, and the second is at far.
type place struct {
	name  string
	enter []string
	far   string
}

func main() { harness.Main(run) }

func run(ctx context.Context, env harness.Env) error {
	near, nearErr := addHost(ctx, env, "near")
	far, farErr := addHost(ctx, env, "far")
	if err := errors.Join(nearErr, farErr); err != nil {
		return err
	}
	inPods, err := startPods(ctx, near, far)
	if err != nil {
		return err
	}
	places := append([]place{{name: "host", far: far.Host.IPv4.String()}}, inPods...)
	times := map[string][][]float64{}
	for round := range *rounds {
		for turn := range places {
			i := (turn + round) % len(places)
			results, err := places[i].measure(ctx, near)
			if err != nil {
				return err
			}
			for load, took := range results {
				if times[load] == nil {
					times[load] = make([][]float64, len(places))
				}
				times[load][i] = append(times[load][i], took)
			}
		}
	}
	fmt.Printf("Microseconds: medians of %d, with the least and the most.\n\n| | host | direct | ordinary | direct to host |\n|---|--:|--:|--:|--:|\n", *rounds)
	for _, load := range slices.Sorted(maps.Keys(times)) {
		t := times[load]
		fmt.Printf("| %s | %s | %s | %s | %.2f |\n", load, gauge.Spread(t[0]), gauge.Spread(t[1]), gauge.Spread(t[2]), gauge.Median(t[0])/gauge.Median(t[1]))
	}
	return nil
}

func addHost(ctx context.Context, env harness.Env, name string) (*testhost.User, error) {
	u, err := env.AddUser(name, testhost.UserOptions{})
	if err != nil {
		return nil, err
	}
	// A default of BBR would measure its pacing.
	if err := errors.Join(u.Host.Sysctl("net/ipv4/tcp_congestion_control=reno"), u.Host.WriteFile(script, loads, 0o644), u.WriteFile("kelp.yaml", config, 0o644)); err != nil {
		return nil, err
	}
	return u, u.Command(ctx, python, script, "daemon").Start()
}

func startPods(ctx context.Context, near, far *testhost.User) (places []place, err error) {
	archive, err := images.MPI.Archive(ctx, images.DockerArchive, image)
	if err != nil {
		return nil, err
	}
	kinds := []string{"direct", "ordinary"}
	var pods strings.Builder
	for _, kind := range kinds {
		for _, node := range []string{"kelp", "far"} {
			fmt.Fprintf(&pods, pod, kind, node, kind == "direct")
		}
	}
	err = errors.Join(near.CopyFile(archive, "image.tar"), near.WriteFile("pods.yaml", pods.String(), 0o644))
	kelp := func(u *testhost.User, args string) (out string) {
		if err == nil {
			out, err = u.Run(ctx, "kelp", strings.Fields(args)...)
		}
		return out
	}
	kelp(near, "up --config kelp.yaml --advertise-address "+near.Host.IPv4.String())
	token := kelp(near, "token create")
	err = errors.Join(err, far.WriteFile("token", token, 0o600))
	kelp(far, "join --config kelp.yaml --token-file token")
	kelp(near, "image load image.tar")
	kelp(near, "kubectl apply -f pods.yaml")
	kelp(near, "kubectl wait --for=condition=Ready --timeout=5m -f pods.yaml")
	for _, kind := range kinds {
		address := kelp(near, "kubectl get pod "+kind+"-far -o jsonpath={.status.podIP}")
		places = append(places, place{kind, []string{"kelp", "kubectl", "exec", kind + "-kelp", "--"}, address})
	}
	return places, err
}

func (p place) measure(ctx context.Context, near *testhost.User) (results map[string]float64, _ error) {
	command := slices.Concat(p.enter, []string{"mpirun", "--mca", "plm_rsh_agent", python + " " + script + " rsh"},
		strings.Fields("--allow-run-as-root --bind-to none --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include eth0 --mca btl_tcp_disable_family 6 --mca oob_tcp_disable_ipv6_family 1"),
		[]string{"--host", "localhost," + p.far, python, script, "measure", fmt.Sprint(length.Seconds())})
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	out, err := near.Run(ctx, command[0], command[1:]...)
	if err == nil {
		err = json.Unmarshal([]byte(out), &results)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w\n%s", p.name, err, out)
	}
	return results, nil
}
