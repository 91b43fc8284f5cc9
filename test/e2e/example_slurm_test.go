//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"kelp/test/images"
	"kelp/test/testhost"
)

// slurmConf has Slurm run as the user, so that it cannot touch the machine's
// cgroups. linuxproc sends a job's signals to every one of its processes.
const slurmConf = `ClusterName=test
SlurmctldHost=%[1]s(%[2]s)
SlurmUser=ann
SlurmdUser=ann
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/%[4]s
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
SlurmdTimeout=0
MessageTimeout=100
MailProg=/bin/true
PluginDir=%[3]s
StateSaveLocation=/tmp/slurm
SlurmdSpoolDir=/tmp/slurm
SlurmctldPidFile=/tmp/slurm/slurmctld.pid
SlurmdPidFile=/tmp/slurm/slurmd.pid
SlurmdLogFile=/tmp/slurm/slurmd.log
PartitionName=all Nodes=ALL Default=YES
`

var slurmDaemon = regexp.MustCompile(`slurm(d|ctld|scriptd)`)

// site is hosts with one user, one home and Debian's Slurm.
type site []terminal

func newSite(t *testing.T, size int, proctrack string, account testhost.UserOptions) site {
	t.Helper()
	root, err := os.MkdirTemp(lan.Dir(), "slurm-")
	check(t, err)
	// Unpacked, since installing them would start their services on the machine.
	for name := range strings.FieldsSeq("slurmctld slurmd slurm-client slurm-wlm-basic-plugins libhwloc15 libnuma1") {
		dir, err := images.Unpacked(t.Context(), name)
		check(t, err)
		check(t, exec.Command("cp", "-r", dir+"/usr", root).Run())
	}
	check(t, exec.Command("chmod", "-R", "a+rX", root).Run())
	plugins, _ := filepath.Glob(root + "/usr/lib/*/slurm-wlm")
	if len(plugins) != 1 {
		t.Fatalf("want one folder of Slurm's plugins, got %q", plugins)
	}

	first := newUser(t, newHost(t), "ann", account)
	first = first.with("SLURM_CONF="+root+"/slurm.conf", "LD_LIBRARY_PATH="+plugins[0]+":"+filepath.Dir(plugins[0]),
		fmt.Sprintf("PATH=%s:%s/usr/bin:%[2]s/usr/sbin:/usr/bin:/bin", first.Path("bin"), root))
	hosts := site{first}
	for range size - 1 {
		user, err := newHost(t).Admit(first.User)
		check(t, err)
		hosts = append(hosts, terminal{user, t})
	}
	conf := fmt.Sprintf(slurmConf, first.Host.Name, first.Host.IPv4, plugins[0], proctrack)
	for _, s := range hosts {
		conf += fmt.Sprintf("NodeName=%s NodeAddr=%s\n", s.Host.Name, s.Host.DNSName())
		s.run("mkdir /tmp/slurm")
	}
	check(t, os.WriteFile(root+"/slurm.conf", []byte(conf), 0o644))
	check(t, os.WriteFile(root+"/cgroup.conf", []byte("CgroupPlugin=cgroup/v1\n"), 0o644))
	daemons := []job{first.start("exec slurmctld-wlm -D")}
	for _, s := range hosts {
		daemons = append(daemons, s.start(`exec slurmd-wlm -D -d "$(command -v slurmstepd-wlm)"`))
	}
	t.Cleanup(func() {
		if t.Failed() {
			for _, daemon := range daemons {
				t.Log(daemon.output())
			}
			t.Log(first.try("tail -n 100 slurm-*.out").stdout)
		}
	})
	first.eventually("sinfo --noheader --format '%D %t'", fmt.Sprintf("%d idle", size))
	return hosts
}

// submit returns a terminal that has the job's ID as $JOB.
func (hosts site) submit(s terminal, args string) terminal {
	s.t.Helper()
	return s.with("JOB=" + s.run(fmt.Sprintf("sbatch --parsable --nodes %d --nodelist %s slurm/kelp.sbatch %s", len(hosts), strings.Join(hosts.names(), ","), args)))
}

func (hosts site) names() (names []string) {
	for _, host := range hosts {
		names = append(names, host.Host.Name)
	}
	return names
}

// awaitClean waits for the job's end, and checks that it has left only its output and the stopped cluster.
func (hosts site) awaitClean(s terminal, state string) {
	s.t.Helper()
	s.eventually("squeue --noheader --jobs $JOB --states COMPLETED,FAILED,CANCELLED,TIMEOUT | grep -vw CG")
	s.prints("scontrol show job $JOB", "JobState="+state)
	for _, host := range hosts {
		host = host.in(s.t)
		waitFor(s.t, func() error {
			left := slices.DeleteFunc(host.processes(), func(p testhost.Process) bool {
				return slurmDaemon.MatchString(p.Args[0])
			})
			if len(left) > 0 {
				return fmt.Errorf("processes are left on %s: %v", host.Host.Name, left)
			}
			return nil
		})
		host.equals("ls -A /tmp", "slurm")
	}
	s.equals("ls -A | grep -v -e '^slurm-.*out$' -e '[.]tar$' | LC_ALL=C sort | xargs", ".kube .local bin kelp-volumes slurm")
	s.equals("kelp list -o json | jq -r '.[] | .name, .state' | xargs", "slurm stopped")
	s.equals(`grep -c 'kelp1\.' slurm-$JOB.out || true`, "0")
}

func TestExampleSlurm(t *testing.T) {
	skipUnlessExamples(t, "test-slurm")
	hosts := newSite(t, 3, "linuxproc", ordinary)
	s := hosts[0]
	s.copyExample("slurm")
	archive, err := images.Toolbox.Archive(t.Context(), images.DockerArchive, "docker.io/library/busybox:1.37")
	check(t, err)
	check(t, s.CopyFile(archive, "busybox.tar"))
	s.run(`sed 's/echo "rank.*"/echo "so far on $NODE"; exec sleep 86399/' slurm/job.yaml >slurm/endless.yaml
		sed 's/echo "rank/[ $JOB_COMPLETION_INDEX != 1 ] || { yes $(seq -s x 300) | head -n 12000; sleep 12; }; &/' slurm/job.yaml >slurm/wordy.yaml
		printf 'apiVersion: kelp/v1\nmounts: [{host: job.yaml, node: /job.yaml}]\nkubelet: {config: {maxPods: 50}}\n' >slurm/kelp.yaml`)

	s.step("a Job runs on every node", func(s terminal) {
		s = hosts.submit(s.with("KELP_CONFIG=slurm/kelp.yaml"), "slurm/wordy.yaml busybox.tar")
		hosts.awaitClean(s, "COMPLETED")
		s.equals("grep -c '] 1x2x.*x300$' slurm-$JOB.out", "12000") // Past the 10 MiB at which logs are rotated.
		for i, node := range append(hosts[1:].names(), "slurm") {
			s.prints("cat slurm-$JOB.out", fmt.Sprintf("rank %d on ", i), " on "+node+"\n")
		}
	})
	s.step("a node cannot join", func(s terminal) {
		s = s.with("KELP_SCRATCH=/tmp/slurm/scratch")
		for _, host := range hosts[:2] {
			host.in(s.t).run("mkdir /tmp/slurm/scratch")
		}
		s = hosts.submit(s, "slurm/job.yaml busybox.tar")
		hosts.awaitClean(s, "FAILED")
		s.prints("cat slurm-$JOB.out", hosts[2].Host.Name+" could not join")
		for _, host := range hosts[:2] {
			host.in(s.t).run("rmdir /tmp/slurm/scratch")
		}
	})
	for name, c := range map[string]struct{ stop, state string }{
		"scancel":                     {"scancel $JOB", "CANCELLED"},
		"SIGTERM to the script alone": {"scancel --batch --signal TERM $JOB", "FAILED"},
	} {
		s.step(name, func(s terminal) {
			s = hosts.submit(s, "slurm/endless.yaml busybox.tar")
			for _, host := range hosts {
				host.in(s.t).eventually("pgrep -xf 'sleep 86399'")
			}
			for _, node := range append(hosts[1:].names(), "slurm") {
				s.eventually("cat slurm-$JOB.out", "so far on "+node+"\n")
			}
			s.run(c.stop)
			hosts.awaitClean(s, c.state)
		})
	}
}

func TestExampleMPI(t *testing.T) {
	skipUnlessExamples(t, "test-mpi")
	all := newSite(t, 4, "linuxproc", testhost.UserOptions{SubIDs: testhost.NoSubIDs})
	s := all[0]
	s.copyExample("slurm")
	archive, err := images.MPI.Archive(t.Context(), images.OCIArchive, "localhost/mpi:1")
	check(t, err)
	check(t, s.CopyFile(archive, "mpi.tar"))

	s.write("slurm/direct.yaml", "apiVersion: kelp/v1\nnetwork: {directSockets: true, allowUnsealedSockets: true}\n")

	// The second job has another first host, more hosts, direct sockets, and no image to load.
	for i, run := range []struct {
		hosts site
		login terminal
		image string
	}{{all[:2], all[3], "mpi.tar"}, {all[1:], all[0].with("KELP_CONFIG=" + s.Path("slurm/direct.yaml")), ""}} {
		run.login.step(fmt.Sprint("job ", i+1), func(s terminal) {
			s = run.hosts.submit(s, "slurm/mpi.yaml "+run.image)
			s.eventually("grep -e '^Running job' -e '^kelp.sbatch' slurm-$JOB.out")
			s.equals("kelp kubectl --name slurm get nodes -o jsonpath={..metadata.name}", strings.Join(append(run.hosts[1:].names(), "slurm"), " "))
			s.prints("kelp kubeconfig --name slurm", "https://"+run.hosts[0].Host.IPv4.String()+":")
			run.hosts.awaitClean(s, "COMPLETED")
			t.Log(s.run("cat slurm-$JOB.out"))
			s.prints("cat slurm-$JOB.out", fmt.Sprintf("run %d: %d ranks on %[2]d nodes, pi is 3.1", i+1, len(run.hosts)))
			s.equals("grep -q 'not encrypted' slurm-$JOB.out && echo 1 || echo 0", fmt.Sprint(i))
			s.equals("grep -i '^note' slurm-$JOB.out | sort | uniq --repeated", "")
		})
	}
}
