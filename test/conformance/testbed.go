package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"kelp/internal/contract/nodefs"
	"kelp/test/registry"
	"kelp/test/testhost"
)

// work is the folder in the user's home with the suite's programs. For those
// that run in the node, it is mounted there at /work.
const work = "work"

// testbed is a closed network with a registry, and a user with a cluster.
type testbed struct {
	*testhost.Network
	options
	registry *registry.Registry
	user     *testhost.User
}

// newTestbed starts the cluster. Unless it returns nil, the caller closes it.
func newTestbed(ctx context.Context, o options) (*testbed, error) {
	n, err := testhost.NewNetwork(testhost.Options{})
	if err != nil {
		return nil, err
	}
	b := &testbed{Network: n, options: o}
	if b.registry, err = registry.Start(ctx, n); err != nil {
		return b, err
	}
	h, err := n.AddHost("laptop")
	if err != nil {
		return b, err
	}
	grant := testhost.UserOptions{SubIDs: 65536 * (1 + o.suite.blocks)}
	if o.ids == singleID {
		grant.SubIDs = testhost.NoSubIDs
	}
	if b.user, err = h.AddUser("ann", grant); err != nil {
		return b, err
	}
	if err := b.furnish(ctx); err != nil {
		return b, err
	}
	up := []string{"up", "--config", "kelp.yaml", "--timeout", "10m"}
	if o.nodes > 1 {
		up = append(up, "--nodes", strconv.Itoa(o.nodes))
	}
	if o.suite.program.inNode() {
		up = append(up, "--mount", b.user.Path(work)+":/"+work)
	}
	if _, err = b.user.Run(ctx, "kelp", up...); err != nil {
		return b, err
	}
	return b, b.forceIsolation(ctx)
}

// idleKubelet keeps the kubelet from removing critest's pods as orphans: it
// removes none until it has heard from each source of pods, and this one, in
// the node, never answers. The flags keep the containers that have exited.
const idleKubelet = `kubelet:
  config: {staticPodURL: "http://127.0.0.1:9/"}
  flags: {minimum-container-ttl-duration: 24h, maximum-dead-containers-per-container: "1000"}
`

// testedKubelet has what e2e_node.test gives a kubelet that it starts itself.
const testedKubelet = `kubelet:
  config: {staticPodPath: /` + work + `/manifests, fileCheckFrequency: 10s, readOnlyPort: 10255, volumeStatsAggPeriod: 10s}
`

// systemSpec replaces e2e_node.test's demands on the machine, which include cgroups.
const systemSpec = "system.json"

// furnish fills the user's home.
func (b *testbed) furnish(ctx context.Context) error {
	config := "apiVersion: kelp/v1\nimages:\n  registries:\n"
	for _, name := range []string{"registry.k8s.io", "k8s.gcr.io", "gcr.io"} {
		config += fmt.Sprintf("    %s: {mirrors: [\"https://%s\"], ca: ca.crt}\n", name, b.registry.TLS)
	}
	if b.isolation == "annotated" {
		config += "gvisor:\n  userNamespaceAnnotation: {enabled: true}\n"
	}
	var errs []error
	switch b.suite.program {
	case critest:
		config += idleKubelet
		errs = append(errs, b.carry(ctx, "ipcmk"))
	case e2eNode:
		config += testedKubelet
		errs = append(errs,
			b.user.WriteFile(filepath.Join(work, systemSpec), `{"os": "Linux", "kernelSpec": {"versions": [".*"]}}`, 0o644),
			b.user.WriteFile(filepath.Join(work, "manifests", ".keep"), "", 0o644),
		)
	}
	// A test copies it into a pod, so it cannot be kelp's own.
	kubectl, err := exec.LookPath("kubectl")
	errs = append(errs, err,
		b.user.Install(b.kelp, "kelp"),
		b.user.Install(kubectl, "kubectl"),
		b.user.WriteFile("ca.crt", b.registry.CA, 0o644),
		b.user.WriteFile("kelp.yaml", config, 0o644),
	)
	if b.suite.program != gateway {
		errs = append(errs, b.install(filepath.Join(b.programs, "ginkgo"), "."))
	}
	return errors.Join(append(errs, b.install(filepath.Join(b.programs, string(b.suite.program)), "."))...)
}

// install copies a program to a folder below work.
func (b *testbed) install(program, folder string) error {
	to := filepath.Join(work, folder, filepath.Base(program))
	return errors.Join(b.user.CopyFile(program, to), os.Chmod(b.user.Path(to), 0o755))
}

// carry makes one of the machine's programs work in the node, which has no C library.
func (b *testbed) carry(ctx context.Context, name string) error {
	files, err := b.user.Run(ctx, "sh", "-ec", `command -v "$0"; ldd "$(command -v "$0")" | grep -o '/[^ ]*'`, name)
	errs := []error{err}
	for file := range strings.FieldsSeq(files) {
		errs = append(errs, b.install(file, "lib"))
	}
	script := fmt.Sprintf("#!/bin/sh\ncd /%s/lib && exec ./ld-* --library-path . ./%s \"$@\"\n", work, name)
	return errors.Join(append(errs, b.user.WriteFile(filepath.Join(work, name), script, 0o755))...)
}

// command prepares a program of the work folder, to run there.
func (b *testbed) command(ctx context.Context, name string, args ...string) *testhost.Cmd {
	const inFolder = `cd "$0" && PATH=$PATH:$PWD exec "$@"`
	args = append([]string{"./" + name}, args...)
	if b.suite.program.inNode() {
		return b.user.Command(ctx, "kelp", append([]string{"shell", "--", "sh", "-c", inFolder, "/" + work}, args...)...)
	}
	return b.user.Command(ctx, "sh", append([]string{"-c", inFolder, work}, args...)...)
}

// ginkgo runs the suite's program. Its exit code matters only if it leaves no report.
func (b *testbed) ginkgo(ctx context.Context, out io.Writer, flags, programFlags []string) (suiteReport, error) {
	const file = "report.json"
	path := b.user.Path(filepath.Join(work, file))
	if err := os.RemoveAll(path); err != nil {
		return suiteReport{}, err
	}
	flags = append(flags, "--no-color", "--silence-skips", "--timeout=24h", "--json-report="+file, string(b.suite.program), "--")
	cmd := b.command(ctx, "ginkgo", append(flags, programFlags...)...)
	cmd.Stdout, cmd.Stderr = out, os.Stderr
	// When interrupted, Ginkgo cleans up and reports the tests that have ended.
	cmd.Cancel = func() error { return cmd.SignalGroup(syscall.SIGINT) }
	cmd.WaitDelay = 5 * time.Minute
	runErr := cmd.Run()
	var reports []suiteReport
	if err := readJSON(path, &reports); err != nil || len(reports) != 1 || len(reports[0].SpecReports) == 0 {
		return suiteReport{}, errors.Join(errors.New("no report came from Ginkgo"), runErr, err)
	}
	return reports[0], nil
}

func (b *testbed) list(ctx context.Context) (listing, error) {
	if b.suite.program == gateway {
		return b.listGateway(ctx)
	}
	r, err := b.ginkgo(ctx, io.Discard, []string{"--dry-run"}, nil)
	return r.listing(), err
}

// test runs the named tests.
func (b *testbed) test(ctx context.Context, description string, names []string) ([]outcome, error) {
	version, err := b.user.Run(ctx, "kelp", "version")
	if err != nil {
		return nil, err
	}
	version, _, _ = strings.Cut(version, "\n")
	version = strings.Join(strings.Fields(version), " ")
	if err := b.pushImages(ctx); err != nil {
		return nil, err
	}
	if b.suite.program == gateway {
		return b.testGateway(ctx, names, version)
	}
	programFlags, err := b.programFlags(ctx)
	if err != nil {
		return nil, err
	}
	procs := strconv.Itoa(min(b.procs, len(names)))
	r, err := b.ginkgo(ctx, os.Stdout, []string{"--procs=" + procs, "--focus=" + focus(description, names)}, programFlags)
	return r.outcomes(version), err
}

// programFlags tell the suite's program where the cluster is.
func (b *testbed) programFlags(ctx context.Context) ([]string, error) {
	runtime := "unix://" + nodefs.ContainerdSocket
	switch b.suite.program {
	case critest:
		return []string{"--runtime-endpoint=" + runtime, "--image-endpoint=" + runtime}, nil
	case e2eNode:
		// This program logs in only with a token.
		token, err := b.user.Run(ctx, "sh", "-ec", `
			kubectl create serviceaccount tests >&2
			kubectl create clusterrolebinding tests --clusterrole cluster-admin --serviceaccount default:tests >&2
			kubectl create token tests --duration 24h`)
		return []string{
			"--start-services=false", "--prepull-images=false", "--system-spec-file=" + systemSpec, "--container-runtime-endpoint=" + runtime,
			"--dns-domain=" + nodefs.ClusterDomain, fmt.Sprintf("--host=https://127.0.0.1:%d", nodefs.APIPort), "--bearer-token=" + strings.TrimSpace(token),
		}, err
	default:
		return []string{"--kubeconfig=" + b.user.Path(".kube/config"), "--kubectl-path=" + b.user.Path("bin/kubectl"), "--num-nodes=" + strconv.Itoa(b.nodes)}, nil
	}
}

// logs are the cluster's own, or why they cannot be had.
func (b *testbed) logs() string {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	out, err := b.user.Run(ctx, "kelp", "logs")
	if err != nil {
		return out + err.Error()
	}
	return out
}
