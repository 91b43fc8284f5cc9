package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"time"

	"kelp/bench/gauge"
	"kelp/internal/host/net/agent"
	"kelp/test/images"
	"kelp/test/testhost"
)

const podManifest = `
apiVersion: v1
kind: Pod
metadata: {name: %[1]s, labels: {worker: %[1]s}, annotations: {kelp/direct-sockets: "%[4]v"}}
spec:
  nodeName: %[1]s
  containers:
  - name: worker
    image: %[2]s
    imagePullPolicy: Never
    command: [/netbench, worker, "%[3]d"]
    ports:
    - {containerPort: %[3]d, hostPort: %[3]d, protocol: TCP}
    - {containerPort: %[3]d, hostPort: %[3]d, protocol: UDP}
    volumeMounts: [{name: worker, mountPath: /netbench, readOnly: true}]
  volumes: [{name: worker, hostPath: {path: /mnt/netbench}}]
---`

// startKelp makes a cluster of the two hosts, with a worker in a pod on each.
func startKelp(ctx context.Context, l *lab, c *contender) (err error) {
	const image = "bench.test/toolbox:1"
	archive, err := images.Toolbox.Archive(ctx, images.DockerArchive, image)
	if err != nil {
		return err
	}
	isDirect, home := c.name == directName, []string{}
	if isDirect {
		home = []string{"KELP_HOME=direct", "KUBECONFIG=direct.kubeconfig"}
	}
	pods := fmt.Sprintf(podManifest, "kelp", image, c.port, isDirect) + fmt.Sprintf(podManifest, "far", image, c.port, isDirect)
	config := fmt.Sprintf("apiVersion: kelp/v1\nnetwork: {directSockets: %v, allowUnsealedSockets: %[1]v}\nmounts: [{host: %s, node: /mnt/netbench, readOnly: true}]\n", isDirect, l.worker)
	err = errors.Join(l.near.Install(l.Kelp, "kelp"), l.far.Install(l.Kelp, "kelp"), l.near.CopyFile(archive, "image.tar"), l.near.WriteFile("pods.yaml", pods, 0o644),
		l.near.WriteFile("kelp.yaml", config, 0o644), l.far.WriteFile("kelp.yaml", config, 0o644))
	kelp := func(user *testhost.User, args ...string) (out string) {
		if err == nil {
			out, err = user.Run(ctx, "env", slices.Concat(home, []string{"kelp"}, args)...)
		}
		return out
	}
	kelp(l.near, "up", "--config", "kelp.yaml", "--publish-address", "0.0.0.0", "--advertise-address", l.near.Host.IPv4.String())
	token := kelp(l.near, "token", "create")
	err = errors.Join(err, l.far.WriteFile("token", token, 0o600))
	kelp(l.far, "join", "--config", "kelp.yaml", "--token-file", "token")
	kelp(l.near, "image", "load", "image.tar")
	kelp(l.near, "kubectl", "apply", "-f", "pods.yaml")
	kelp(l.near, "kubectl", "wait", "--for=condition=Ready", "--timeout=2m", "-f", "pods.yaml")
	address := kelp(l.near, "kubectl", "get", "pod", "far", "-o", "jsonpath={.status.podIP}")
	if err != nil {
		description, _ := l.near.Run(ctx, "kelp", "kubectl", "describe", "pods")
		return fmt.Errorf("%w\n%s", err, description)
	}
	c.farPod, err = netip.ParseAddrPort(fmt.Sprint(strings.TrimSpace(address), ":", c.port))
	return err
}

// measureKelpAlone prints the figures for which the peers have no match.
func (l *lab) measureKelpAlone(ctx context.Context) (err error) {
	i := slices.IndexFunc(l.running, func(c contender) bool { return c.name == "kelp" })
	if i >= 0 && l.only.MatchString("Opening a port") {
		err = l.measureOpening(ctx, l.running[i])
	}
	if i >= 0 && err == nil && l.only.MatchString("Memory") {
		err = l.measureMemory(ctx, l.running[i])
	}
	return err
}

const serviceManifest = `
apiVersion: v1
kind: Service
metadata: {name: port}
spec: {type: NodePort, selector: {worker: kelp}, ports: [{port: %d, nodePort: %d}]}
`

// measureOpening times a Service from the start of the command that creates it
// to the pod's first answer to the other host, and likewise until it is gone.
func (l *lab) measureOpening(ctx context.Context, c contender) error {
	times := map[string][]float64{}
	for round := range l.rounds {
		address := netip.AddrPortFrom(l.near.Host.IPv4, uint16(30100+round))
		if err := l.near.WriteFile("service.yaml", fmt.Sprintf(serviceManifest, c.port, address.Port()), 0o644); err != nil {
			return err
		}
		for _, verb := range []string{"create", "delete"} {
			time.Sleep(time.Second) // Upstream's controllers pace changes that follow each other.
			began := time.Now()
			if _, err := l.near.Run(ctx, "kelp", "kubectl", verb, "-f", "service.yaml"); err != nil {
				return err
			}
			for ; l.answers(ctx, address) != (verb == "create"); time.Sleep(5 * time.Millisecond) {
				if time.Since(began) > time.Minute {
					return fmt.Errorf("a minute after kubectl %s, %s is as before", verb, address)
				}
			}
			times[verb] = append(times[verb], time.Since(began).Seconds()*1e3)
		}
	}
	fmt.Printf("\nA new NodePort answers %s ms after kubectl starts, and a deleted one has stopped after %s ms.\n",
		gauge.Spread(times["create"]), gauge.Spread(times["delete"]))
	return nil
}

func (l *lab) answers(ctx context.Context, address netip.AddrPort) bool {
	conn, err := l.far.Dial(ctx, "tcp", address.String())
	if err != nil {
		return false
	}
	defer conn.Close()
	one := []byte{forOnce}
	_, sendErr := conn.Write(one)
	deadlineErr := conn.SetDeadline(time.Now().Add(100 * time.Millisecond))
	_, err = io.ReadFull(conn, one)
	return errors.Join(sendErr, deadlineErr, err) == nil
}

func (l *lab) measureMemory(ctx context.Context, c contender) error {
	const wanted = 10000
	o, err := l.ask(ctx, l.published(c), job{Load: "hold", Target: l.remote(), Count: wanted})
	if err != nil {
		return fmt.Errorf("hold connections: %w", err)
	}
	agents, err := gauge.Of(l.near, agent.Entry)
	if err != nil || len(agents) == 0 {
		return fmt.Errorf("found no agent (%v)", err)
	}
	// The cluster with direct sockets has an agent too, which is idle.
	var most float64
	for i := range agents {
		most = max(most, agents[i:i+1].Megabytes("Rss"))
	}
	fmt.Printf("\nWith %d connections open, the agent's resident memory is %.0f MB.\n", o.Count, most)
	if o.Count < wanted {
		fmt.Println("The limit on open files allowed the pod no more.")
	}
	return nil
}
