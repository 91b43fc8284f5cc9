//go:build e2e

package e2e

import (
	"bytes"
	"os"
	"runtime"
	"testing"

	"github.com/apptainer/sif/v2/pkg/sif"
)

func TestImageLoadOfRootFileSystems(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.run(`mkdir -p roots/plain/{bin,.singularity.d/env}; cd roots/plain
		cp /bin/busybox bin; for name in sh env cat; do ln bin/busybox bin/$name; done
		printf 'export GREETING="hello there"\nexport WHO=image\n' >.singularity.d/env/90-environment.sh
		printf '#!/bin/sh\necho "$GREETING" "$WHO" "$@"\n' >.singularity.d/runscript; chmod +x .singularity.d/runscript
		cd ..; mksquashfs plain squashfs -all-root -quiet -no-progress
		cp -a plain scripted; echo 'export GREETING=$(echo computed)' >scripted/.singularity.d/env/91-environment.sh
		tar -czf Packed_1.tar.gz scripted`)
	squashfs, err := os.ReadFile(s.Path("roots/squashfs"))
	check(t, err)
	partition, err := sif.NewDescriptorInput(sif.DataPartition, bytes.NewReader(squashfs), sif.OptPartitionMetadata(sif.FsSquash, sif.PartPrimSys, runtime.GOARCH))
	check(t, err)
	var file sif.Buffer
	_, err = sif.CreateContainer(&file, sif.OptCreateWithDescriptors(partition))
	check(t, err)
	s.write("roots/solver.sif", string(file.Bytes()))

	s.equals("cd roots; kelp image load solver.sif plain/ Packed_1.tar.gz | xargs", "localhost/solver:latest localhost/plain:latest localhost/packed-1:latest")
	s.equals("cat roots/solver.sif | kelp image load --tag localhost/piped:1 -", "localhost/piped:1")
	s.fails("kelp image load - <roots/solver.sif", "--tag")
	s.fails("head -c 100000 roots/solver.sif >roots/cut.sif; kelp image load roots/cut.sif", "cut.sif", "truncated")
	pods := []struct{ name, container, want string }{
		{"sif", "image: localhost/solver, args: [one, two]", "hello there image one two"},
		{"folder", "image: localhost/plain, env: [{name: WHO, value: pod}]", "hello there pod"},
		{"tar", "image: localhost/packed-1, args: [one]", "computed image one"},
		{"command", `image: "localhost/piped:1", command: [sh, -c, "echo $GREETING"]`, "hello there"},
	}
	for _, pod := range pods {
		s.createPod(pod.name, "restartPolicy: Never\ncontainers: [{name: main, "+pod.container+"}]")
	}
	s.await("--for=jsonpath={.status.phase}=Succeeded pods --all")
	for _, pod := range pods {
		s.equals("kubectl logs "+pod.name, pod.want)
	}
}
