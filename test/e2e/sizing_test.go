//go:build e2e

package e2e

import (
	"flag"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"kelp/test/images"
)

var condaJDK = flag.String("jdk", "", "the `folder` in which micromamba has installed openjdk")

const sizedGoProgram = `package main

import (
	"fmt"
	"runtime"
	"time"
)

func main() {
	for {
		fmt.Printf("cores=%d\n", runtime.GOMAXPROCS(0))
		time.Sleep(time.Second)
	}
}
`

// sizedImage has Debian's nginx and JVM, and a Go program.
func sizedImage(t *testing.T) images.Image {
	dir := t.TempDir()
	if out, err := exec.Command(filepath.Join(*condaJDK, "bin/javac"), "--release", "17", "-d", dir, "testdata/Sized.java").CombinedOutput(); err != nil {
		t.Fatalf("javac: %v\n%s", err, out)
	}
	class, err := images.Copy(filepath.Join(dir, "Sized.class"), "/Sized.class", 0o644)
	check(t, err)
	im := images.Nginx
	im.Name, im.Layers = "sized:1", append(slices.Clip(im.Layers),
		images.Layer{Packages: []string{"default-jre-headless"}, Over: []string{"nginx"}, Except: []string{"*perl*", "debconf", "ca-certificates*"}},
		images.Layer{Programs: map[string]string{"/bin/sized": sizedGoProgram}, Files: []images.File{
			class, {Path: "/etc/nginx/auto.conf", Content: "user www-data; daemon off; worker_processes auto; error_log stderr notice; events {}\n"},
		}})
	return im
}

func TestProgramsSizeThemselves(t *testing.T) {
	if *condaJDK == "" {
		t.Skip("make test-sizing runs this")
	}
	needTwoCores(t)
	check(t, reg.Push(t.Context(), sizedImage(t)))
	for name, c := range map[string]struct {
		cluster clusterSpec
		modes   []mode
	}{
		"subordinate IDs": {clusterSpec{}, []mode{noIsolation, modes[0], modes[1]}},
		"a single ID":     {clusterSpec{user: singleID.spec.user}, []mode{noIsolation}},
		"crun":            {clusterSpec{config: "runtime: crun\n"}, []mode{noIsolation}},
	} {
		t.Run(name, func(t *testing.T) {
			c.cluster.flags, c.cluster.prepare = "--mount ~/jdk:/mnt/jdk:ro", func(s terminal) {
				s.run("mkdir jdk")
				terminal{s.Host.Root(), t}.run(`mount --bind -o ro "$1" "$2"`, *condaJDK, s.Path("jdk"))
			}
			s := newCluster(t, c.cluster)
			for _, m := range c.modes {
				t.Run(m.name, func(t *testing.T) { s.in(t).sizesPrograms(m, false) })
			}
			// A node without the hierarchies of cgroup v1 does as on a host with cgroup v2. Java 17, and
			// the management beans of any Java, would still find version 1 in this kernel's /proc/cgroups.
			s.run("kelp shell -- sh -ec 'for dir in /run/cgroup-v1/*; do [ ! -e $dir ] || umount -l $dir; done'")
			t.Run("cgroup v2", func(t *testing.T) { s.in(t).sizesPrograms(noIsolation, true) })
		})
	}
}

func (s terminal) sizesPrograms(m mode, feignedV2 bool) {
	const debianJVM = "Debian's JVM"
	goSees := func(_, cores int) string { return fmt.Sprint("cores=", cores) }
	javaSees := func(mebibytes, cores int) string {
		if feignedV2 {
			return fmt.Sprint("heap=fits cores=", cores)
		}
		return fmt.Sprintf("memory=%dMi heap=fits cores=%d", mebibytes, cores)
	}
	// A gVisor pod keeps the number of cores with which it has started.
	grown := 2
	if m.name == "gvisor" {
		grown = 1
	}
	start := func(s terminal, command string) {
		s.t.Cleanup(func() { s.run("kubectl delete pod pod") })
		s.createPod("pod", fmt.Sprintf(`{%s restartPolicy: Never, terminationGracePeriodSeconds: 1, volumes: [{name: jdk, hostPath: {path: /mnt/jdk}}],
containers: [{name: c, image: registry.test/sized:1, command: [sh, -c, 'exec %s'], %s, volumeMounts: [{name: jdk, mountPath: /jdk}]}]}`,
			m.spec, command, small("500m", "256Mi")))
	}
	for _, p := range []struct {
		name, command string
		sees          func(mebibytes, cores int) string
	}{
		{debianJVM, "/usr/lib/jvm/default-java/bin/java -cp / Sized", javaSees},
		{"conda-forge's JVM", "/jdk/lib/jvm/bin/java -cp / Sized", javaSees},
		{"Go", "sized", goSees},
	} {
		if p.name == debianJVM && feignedV2 {
			continue
		}
		s.t.Run(p.name, func(t *testing.T) {
			s := s.in(t)
			start(s, p.command)
			s.eventually("kubectl logs pod --tail 1", p.sees(256, 1))
			s.resize("pod", "2", "512Mi")
			s.eventually("kubectl logs pod --tail 1", p.sees(512, grown))
		})
	}
	s.t.Run("nginx", func(t *testing.T) {
		s := s.in(t)
		start(s, "nginx -c /etc/nginx/auto.conf")
		const workers = " | grep -c 'start worker process [0-9]'"
		s.eventually("kubectl logs pod" + workers)
		s.resize("pod", "2", "512Mi")
		s.eventually("kubectl exec pod -- cat /sys/fs/cgroup/memory.max", fmt.Sprint(512<<20))
		s.equals("kubectl logs pod"+workers, "1")
		// nginx counts the cores only when it starts.
		s.eventually("kubectl exec pod -- sh -c 'timeout 3 nginx -c /etc/nginx/auto.conf 2>&1; true'"+workers, fmt.Sprint(grown))
	})
}
