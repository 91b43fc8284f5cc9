//go:build e2e

package e2e

import (
	"flag"
	"os/exec"
	"path/filepath"
	"testing"
)

var devloop = flag.String("devloop", "", "the `folder` with ko, tilt, docker-buildx and buildctl")

const helloProgram = `package main

import "time"

func main() {
	println("version one")
	time.Sleep(time.Hour)
}
`

func TestOtherToolsBuildAndDeploy(t *testing.T) {
	if *devloop == "" {
		t.Skip("make test-devloop runs this")
	}
	const page = "docs/building.md"
	s := newCluster(t, clusterSpec{flags: "--nodes 2"})
	for _, tool := range []string{"ko", "tilt", "docker-buildx", "buildctl"} {
		check(t, s.Install(filepath.Join(*devloop, tool), tool))
	}
	goTool, err := exec.LookPath("go")
	check(t, err)
	s.run(`ln -s "$1" bin/go; printf '#!/bin/sh\nshift\nexec docker-buildx "$@"\n' >bin/docker; chmod +x bin/docker`, goTool)
	base := reg.TLS + "/toolbox:1"
	s = s.with("KO_DEFAULTBASEIMAGE="+base, "SSL_CERT_FILE="+s.Path("ca.crt"), "TILT_DISABLE_ANALYTICS=true", "GOTELEMETRY=off")
	s.followUntil(page, "## The registry", "### ko")

	s.step("ko", func(s terminal) {
		s.write("go.mod", "module example.com/hello\n")
		s.write("main.go", helloProgram)
		for _, version := range []string{"one", "two"} {
			s.run("sed -i s/one/$1/ main.go", version)
			s.followUntil(page, "### ko", "### Tilt")
			s.eventually("kubectl logs deployment/hello", "version "+version)
		}
	})
	s.step("Tilt", func(s terminal) {
		// Tilt watches the whole folder, so this one is not the home.
		s.writeSite(base, "version one")
		s.run("mkdir site; mv Dockerfile .dockerignore index.html site; echo 'cd ~/site' >cd.sh")
		s = s.with("BASH_ENV=" + s.Path("cd.sh"))
		s.followUntil(page, "### Tilt", "## buildx and buildctl")
		const served = "kubectl exec deployment/site -- cat /site/index.html"
		s.equals(served, "version one")
		s.prints("kubectl get deployment site -o jsonpath={..image}", "localhost:5001/site:tilt-")
		s.start("exec tilt up --stream").await("Pushed localhost:5001/site")
		s.write("site/index.html", "version two")
		s.eventually(served, "version two")
	})
	s.step("buildx and buildctl", func(s terminal) {
		s.writeSite(base, "version three")
		s.follow(page, "## buildx and buildctl")
		for _, tool := range []string{"buildx", "buildctl"} {
			s.wantOutput("kelp-2", "app:"+tool, "cat /site/index.html", "version three")
		}
		s.dockerLogin()
		s.run("docker buildx build --builder kelp --push -t $1/by-buildx:1 .; skopeo inspect --tls-verify=false docker://$2/by-buildx:1", reg.Private, reg.Plain)
		s.run("echo FROM $1/nginx:1 | docker buildx build --builder kelp --output type=image,name=private -f - .", reg.Private)
	})
}
