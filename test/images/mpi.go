package images

import oci "github.com/opencontainers/image-spec/specs-go/v1"

// MPI is what the Containerfile of examples/slurm builds: Open MPI, mpi4py and OpenSSH.
// It also has libibverbs's tools. It idles, and is no part of All.
var MPI = Image{
	Name:   "mpi:1",
	Config: oci.ImageConfig{Env: []string{pathVariable}, Cmd: idle},
	Layers: []Layer{debianLayer, {
		Packages: []string{"openmpi-bin", "openssh-server", "python3-mpi4py", "ibverbs-utils"}, Over: basePackages,
		Except: []string{"*perl*", "adduser", "passwd", "debconf", "init-system-helpers", "usrmerge", "ucf", "runit-helper", "libhwloc-plugins"},
	}, {Files: []File{
		// The packages' scripts would make these.
		{Path: "/etc/passwd", Content: "root:x:0:0:root:/root:/bin/sh\nsshd:x:100:65534::/run/sshd:/bin/false\n"},
		{Path: "/usr/bin/mpirun", Link: "mpirun.openmpi"},
		{Path: "/usr/lib/libpsm_infinipath.so.1", Link: "libpsm1/libpsm_infinipath.so.1.16"},
	}}},
}
