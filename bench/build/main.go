// Command build measures how long a change of one line takes to reach a running pod,
// with kelp build and with Podman in turn. docs/benchmarks.md has the method.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"time"

	"kelp/bench/gauge"
	"kelp/bench/harness"
	"kelp/test/images"
	"kelp/test/testhost"
)

var rounds = flag.Int("rounds", 9, "changes for each figure")

// Each way leaves the image localhost/app:1 in the cluster.
var ways = []string{
	"kelp build -t localhost/app:1 app",
	"podman build --isolation chroot -t localhost/app:1 app && podman save localhost/app:1 | kelp image load -",
}

const dockerfile = `FROM localhost/base
RUN mkdir -p /usr/share/app && echo dependencies >/usr/share/app/installed
COPY page /usr/share/app/
CMD trap exit TERM; sleep 86400 & wait
`

// restart ends when the new pod is ready.
const restart = `kelp kubectl rollout restart deployment/app && kelp kubectl rollout status deployment/app`

const deployment = `{apiVersion: apps/v1, kind: Deployment, metadata: {name: app}, spec: {selector: {matchLabels: {run: app}},
  template: {metadata: {labels: {run: app}}, spec: {containers: [{name: app, image: "localhost/app:1"}]}}}}`

// podmanConfig suits it to a host with no systemd.
const podmanConfig = "[engine]\ncgroup_manager = \"cgroupfs\"\nevents_logger = \"none\"\nruntime = \"crun\"\n"

func main() { harness.Main(run) }

func run(ctx context.Context, env harness.Env) error {
	u, err := env.AddUser("host", testhost.UserOptions{})
	if err != nil {
		return err
	}
	if err := errors.Join(u.WriteFile("app.yaml", deployment, 0o644), u.WriteFile(".config/containers/containers.conf", podmanConfig, 0o644),
		u.WriteFile(".config/containers/storage.conf", "[storage]\ndriver = \"overlay\"\n", 0o644)); err != nil {
		return err
	} else if _, err := u.Run(ctx, "kelp", "up"); err != nil {
		return err
	}
	fmt.Printf("Milliseconds: medians of %d, with the least and the most.\n", *rounds)
	fmt.Println("| Base image | To | kelp build | Podman | Ratio |")
	for _, base := range []images.Image{images.Toolbox, images.Postgres} {
		if err := prepare(ctx, u, base); err != nil {
			return err
		}
		var built, running [2][]float64
		// The first round fills both caches, and does not count.
		for round := range *rounds + 1 {
			for turn := range ways {
				i := (turn + round) % len(ways)
				toImage, toPod, err := change(ctx, u, ways[i])
				if err != nil {
					return err
				} else if round > 0 {
					built[i], running[i] = append(built[i], float64(toImage.Milliseconds())), append(running[i], float64(toPod.Milliseconds()))
				}
			}
		}
		for i, times := range [][2][]float64{built, running} {
			fmt.Printf("| %s | %s | %s | %s | %.2f |\n", base.Name, []string{"the image in the node", "the new pod"}[i],
				gauge.Spread(times[0]), gauge.Spread(times[1]), gauge.Median(times[0])/gauge.Median(times[1]))
		}
	}
	return nil
}

func sh(ctx context.Context, u *testhost.User, script string) error {
	_, err := u.Run(ctx, "bash", "-euo", "pipefail", "-c", script)
	return err
}

// prepare gives both builders the base image, and runs the app.
func prepare(ctx context.Context, u *testhost.User, base images.Image) error {
	archive, err := base.Archive(ctx, images.OCIArchive, "localhost/layered:1")
	if err != nil {
		return err
	}
	if err := errors.Join(u.CopyFile(archive, "base.tar"), u.WriteFile("app/page", "", 0o644), u.WriteFile("app/Dockerfile", dockerfile, 0o644)); err != nil {
		return err
	}
	// Podman refuses the test images' layers, which list some folders twice.
	const flatten = `kelp image load base.tar; printf 'FROM scratch\nCOPY --from=localhost/layered:1 / /' | kelp build -t localhost/base -o base.tar -f - app
		podman load --input base.tar; `
	return sh(ctx, u, flatten+ways[0]+"; kelp kubectl apply -f app.yaml; kelp kubectl rollout status deployment/app")
}

// change starts with one pod and nothing unsynced, so that no change pays for the last.
func change(ctx context.Context, u *testhost.User, way string) (toImage, toPod time.Duration, _ error) {
	// kubectl refuses two restarts in one second.
	const settle = `sleep 1; until [ $(kelp kubectl get pods -o name | wc -l) = 1 ]; do sleep 0.2; done; sync --file-system .`
	page := rand.Text()
	if err := errors.Join(u.WriteFile("app/page", page, 0o644), sh(ctx, u, settle)); err != nil {
		return 0, 0, err
	}
	began := time.Now()
	if err := sh(ctx, u, way); err != nil {
		return 0, 0, err
	}
	toImage = time.Since(began)
	if err := sh(ctx, u, restart); err != nil {
		return 0, 0, err
	}
	return toImage, time.Since(began), sh(ctx, u, settle+"; kelp kubectl exec deployment/app -- grep "+page+" /usr/share/app/page")
}
