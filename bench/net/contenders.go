package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"

	"kelp/internal/net/agent"
	"kelp/test/images"
)

// contender is a network with a worker behind it, whose port it publishes.
type contender struct {
	name string
	port uint16
	// helper is in the arguments of the processes that carry its traffic.
	helper string
	// peer is set for those that kelp is compared with.
	peer bool
	// portsOnly is set for one that carries no outgoing connections.
	portsOnly bool
	version   string
	start     func(context.Context, *lab, *contender) error
}

var contenders = []contender{
	{name: "host", port: 5010, helper: "netbench", start: startBare},
	{name: "kelp", port: 5011, helper: agent.Word, start: startKelp},
	{name: "pasta", port: 5012, helper: "-t 5012", peer: true, start: startPasta},
	{name: "pasta-stable", port: 5015, helper: "-t 5015", peer: true, start: startPasta},
	{name: "slirp4netns", port: 5013, helper: "--api-socket", peer: true, start: startSlirp},
	{name: "RootlessKit", port: 5014, helper: "--port-driver", peer: true, portsOnly: true, start: startRootlessKit},
}

func startBare(ctx context.Context, l *lab, c *contender) (err error) {
	if c.version, err = l.near.Run(ctx, "uname", "-sr"); err != nil {
		return err
	}
	return l.spawn(ctx, l.near, l.workerArgs(c.port)...)
}

const podManifest = `
apiVersion: v1
kind: Pod
metadata: {name: worker}
spec:
  containers:
  - name: worker
    image: %s
    imagePullPolicy: Never
    command: [/netbench, worker, "%[2]d"]
    ports:
    - {containerPort: %[2]d, hostPort: %[2]d, protocol: TCP}
    - {containerPort: %[2]d, hostPort: %[2]d, protocol: UDP}
    volumeMounts: [{name: worker, mountPath: /netbench, readOnly: true}]
  volumes: [{name: worker, hostPath: {path: /mnt/netbench}}]
`

func startKelp(ctx context.Context, l *lab, c *contender) error {
	const image = "bench.test/toolbox:1"
	if err := l.near.Install(l.kelp, "kelp"); err != nil {
		return err
	}
	archive, err := images.Toolbox.Archive(ctx, images.DockerArchive, image)
	if err != nil {
		return err
	}
	if err := l.near.CopyFile(archive, "image.tar"); err != nil {
		return err
	}
	if err := l.near.WriteFile("pod.yaml", fmt.Sprintf(podManifest, image, c.port), 0o644); err != nil {
		return err
	}
	for _, args := range [][]string{
		{"up", "--publish-address", "0.0.0.0", "--mount", l.worker + ":/mnt/netbench:ro"},
		{"image", "load", "image.tar"},
		{"kubectl", "apply", "-f", "pod.yaml"},
	} {
		if _, err := l.near.Run(ctx, "kelp", args...); err != nil {
			return err
		}
	}
	if _, err := l.near.Run(ctx, "kelp", "kubectl", "wait", "--for=condition=Ready", "pod/worker"); err != nil {
		description, _ := l.near.Run(ctx, "kelp", "kubectl", "describe", "pod/worker")
		return fmt.Errorf("%w\n%s", err, description)
	}
	return nil
}

func startPasta(ctx context.Context, l *lab, c *contender) (err error) {
	if c.version, err = l.near.Run(ctx, l.peerBin+c.name, "--version"); err != nil {
		return err
	}
	port := strconv.Itoa(int(c.port))
	return l.spawn(ctx, l.near, append([]string{l.peerBin + c.name, "--foreground", "--quiet", "--config-net", "--mtu", l.mtu,
		"-t", port, "-u", port, "-T", "none", "-U", "none", "--"}, l.workerArgs(c.port)...)...)
}

func startSlirp(ctx context.Context, l *lab, c *contender) (err error) {
	if c.version, err = l.near.Run(ctx, l.peerBin+"slirp4netns", "--version"); err != nil {
		return err
	}
	const script = `echo $$ >slirp.pid; exec "$@"`
	if err := l.spawn(ctx, l.near, append([]string{"unshare", "--map-root-user", "--net", "sh", "-c", script, "sh"}, l.workerArgs(c.port)...)...); err != nil {
		return err
	}
	var pid int
	err = await(ctx, func() error {
		text, _ := os.ReadFile(l.near.Path("slirp.pid"))
		_, err := fmt.Sscanln(string(text), &pid)
		return err
	})
	if err != nil {
		return err
	}
	const api = "/tmp/slirp.sock"
	if err := l.spawn(ctx, l.near, l.peerBin+"slirp4netns", "--configure", "--mtu", l.mtu, "--api-socket", api, strconv.Itoa(pid), "tap0"); err != nil {
		return err
	}
	for _, protocol := range []string{"tcp", "udp"} {
		request := fmt.Sprintf(`{"execute":"add_hostfwd","arguments":{"proto":%q,"host_port":%d,"guest_port":%[2]d}}`, protocol, c.port)
		if err := await(ctx, func() error { return askSlirp(l.near.Host.ProcDir(1)+"/root"+api, request) }); err != nil {
			return err
		}
	}
	return nil
}

func askSlirp(socket, request string) error {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: socket})
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := io.WriteString(conn, request); err != nil {
		return err
	}
	if err := conn.CloseWrite(); err != nil {
		return err
	}
	if answer, err := io.ReadAll(conn); err != nil || !strings.Contains(string(answer), "return") {
		return fmt.Errorf("slirp4netns answered %q (%v)", answer, err)
	}
	return nil
}

func startRootlessKit(ctx context.Context, l *lab, c *contender) (err error) {
	if c.version, err = l.near.Run(ctx, l.peerBin+"rootlesskit", "--version"); err != nil {
		return err
	}
	publish := fmt.Sprintf("0.0.0.0:%d:%[1]d/", c.port)
	return l.spawn(ctx, l.near, append([]string{l.peerBin + "rootlesskit", "--net=none", "--port-driver=builtin",
		"--source-ip-transparent=false", "--publish", publish + "tcp", "--publish", publish + "udp"}, l.workerArgs(c.port)...)...)
}
