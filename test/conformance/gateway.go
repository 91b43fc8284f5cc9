package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"kelp/internal/contract/nodefs"
	"kelp/test/images"
)

// Gateway API's suite is a plain Go test. It runs in the node, where it reaches
// a Gateway at the address in its status: that of Traefik's LoadBalancer.

// traefikValues put Traefik on the ports that the suite's Gateways name. The suite
// makes those itself.
const traefikValues = `providers: {kubernetesGateway: {enabled: true}}
gateway: {enabled: false}
ports: {web: {port: 80}, websecure: {port: 443}}
`

func (b *testbed) listGateway(ctx context.Context) (l listing, _ error) {
	out, err := b.command(ctx, string(gateway), "-list-core").Output()
	for line := range strings.Lines(string(out)) {
		if name, ok := strings.CutPrefix(strings.TrimSpace(line), "core "); ok {
			l.Tests = append(l.Tests, test{Name: name})
		}
	}
	return l, err
}

// gatewayImages are those of the suite's manifests.
func (k *kitchen) gatewayImages() []images.Image {
	all := []images.Image{named(entering(with(images.Image{}, k.program("coredns", "/coredns")), "/coredns"), "coredns/coredns:v1.12.2")}
	echo := runAs(entering(with(images.Image{}, k.program("echo-basic", "/echo-basic")), "/echo-basic"), "65532:65532")
	for _, tag := range []string{"v1.5.1", "v1.6.0-dev.2", "v1.6.0-dev.3"} {
		all = append(all, named(echo, "gateway-api/echo-basic:"+tag))
	}
	return all
}

func (b *testbed) installTraefik(ctx context.Context) error {
	image, err := images.Traefik(ctx, filepath.Join(b.programs, "traefik"))
	if err != nil {
		return err
	}
	helm, err := exec.LookPath("helm")
	errs := []error{err, b.registry.Push(ctx, image), b.user.Install(helm, "helm"), b.user.WriteFile("values.yaml", traefikValues, 0o644)}
	for _, name := range []string{"traefik-chart.tgz", "standard-install.yaml"} {
		errs = append(errs, b.user.CopyFile(filepath.Join(b.programs, name), name))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	const script = `kubectl apply --server-side -f standard-install.yaml
		helm install traefik traefik-chart.tgz --namespace traefik --create-namespace --values values.yaml --wait --timeout 10m "$@"`
	// The test registry is the mirror of this one.
	_, err = b.user.Run(ctx, "sh", append([]string{"-ec", script, "sh"}, image.ChartValues("registry.k8s.io")...)...)
	return err
}

func (b *testbed) testGateway(ctx context.Context, names []string, kelp string) ([]outcome, error) {
	if err := b.installTraefik(ctx); err != nil {
		return nil, fmt.Errorf("install Traefik: %w", err)
	}
	cmd := b.command(ctx, string(gateway), "-kubeconfig="+nodefs.Kubeconfig(nodefs.Admin), "-gateway-class=traefik", "-cleanup-base-resources=false",
		"-test.v", "-test.parallel="+strconv.Itoa(b.procs), "-test.run=^TestConformance$/^("+strings.Join(names, "|")+")$")
	var log bytes.Buffer
	cmd.Stdout, cmd.Stderr = io.MultiWriter(&log, os.Stdout), os.Stderr
	err := cmd.Run()
	all := gatewayOutcomes(log.String(), kelp)
	// Its exit code matters only if no test has run.
	if len(all) == 0 {
		return nil, errors.Join(errors.New("the suite did not start"), err)
	}
	return all, nil
}

var (
	gatewayVerdict = regexp.MustCompile(`(?m)^ +--- (PASS|FAIL|SKIP): TestConformance/(\w+) \(([\d.]+)s\)$`)
	gatewayStates  = map[string]state{"PASS": passed, "FAIL": failed, "SKIP": skipped}
)

// gatewayOutcomes reads the verdicts in the output of a verbose Go test.
func gatewayOutcomes(log, kelp string) []outcome {
	var all []outcome
	for _, m := range gatewayVerdict.FindAllStringSubmatch(log, -1) {
		seconds, _ := strconv.ParseFloat(m[3], 64) // The pattern has checked it.
		all = append(all, outcome{result{Name: m[2], State: gatewayStates[m[1]], Seconds: seconds, Kelp: kelp}, log})
	}
	return all
}
