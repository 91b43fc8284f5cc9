//go:build vm

// Package vm tests kelp on a stock Debian 12 in QEMU: with systemd, cgroup v2,
// Linux 6.1 and default limits. The guest can reach nothing; the tests reach it
// by SSH on loopback, as its users would. Run them with make test-vm.
package vm

import (
	"context"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"syscall"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"
)

var (
	port = flag.Int("port", 0, "use the guest whose SSH server is on this port of loopback, instead of booting one")
	hold = flag.Bool("hold", false, "boot a guest for -port, run no test, and wait")
)

// patience bounds each wait. An emulated guest is about 20 times slower than its machine.
const patience = 30 * time.Minute

// image is the folder that image.sh has filled.
var image string

func TestMain(m *testing.M) {
	flag.Parse()
	if err := run(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(m *testing.M) (err error) {
	if image, err = buildImage(); err != nil {
		return err
	}
	if *port == 0 {
		qemu, err := boot()
		if err != nil {
			return err
		}
		if *hold {
			fmt.Printf("ssh -i %s -p %d root@127.0.0.1\n", filepath.Join(image, "key"), *port)
			return qemu.Wait()
		}
		defer func() { _ = qemu.Process.Kill() }()
	}
	if m.Run() != 0 {
		return errors.New("the tests failed")
	}
	return nil
}

func buildImage() (string, error) {
	recipe, err := os.ReadFile("image.sh")
	cache, cacheErr := os.UserCacheDir()
	if err := errors.Join(err, cacheErr); err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "kelp", "vm", fmt.Sprintf("%.8x", sha256.Sum256(recipe)))
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	fmt.Println("building the guest in", dir)
	cmd := exec.Command("./image.sh", dir)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return dir, cmd.Run()
}

// accelerator picks KVM only with the processor's support: a /dev/kvm without
// it runs only kernels that were made for it.
func accelerator() []string {
	info, _ := os.ReadFile("/proc/cpuinfo")
	if regexp.MustCompile(`\b(vmx|svm)\b`).Match(info) && syscall.Access("/dev/kvm", syscall.O_RDWR) == nil {
		return []string{"-accel", "kvm", "-cpu", "host", "-smp", "2"}
	}
	// Programs pick vector instructions if they can, and those are slow to emulate.
	// The guest's clock counts instructions. By the machine's clock, an idle cluster's
	// periodic work would fill the CPU, and the kubelet's calls would time out.
	return []string{"-accel", "tcg,tb-size=1024", "-cpu", "Nehalem", "-icount", "shift=0"}
}

// boot starts a guest whose writes are thrown away, and sets port.
func boot() (*exec.Cmd, error) {
	free, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return nil, err
	}
	*port = free.Addr().(*net.TCPAddr).Port
	free.Close()
	qemu := exec.Command("qemu-system-x86_64", append(accelerator(),
		"-nodefaults", "-no-user-config", "-display", "none", "-serial", "stdio",
		"-machine", "q35", "-m", "6G", "-device", "virtio-rng-pci",
		"-kernel", "kernel", "-initrd", "initrd",
		// Otherwise a busy machine makes the guest pick a clock that is very slow to read.
		"-append", "root=/dev/vda rw console=ttyS0 quiet tsc=reliable mitigations=off nowatchdog systemd.default_timeout_start_sec=30min",
		"-drive", "file=disk,format=raw,if=virtio,snapshot=on,cache=unsafe",
		"-netdev", fmt.Sprintf("user,id=n,restrict=on,hostfwd=tcp:127.0.0.1:%d-:22", *port),
		"-device", "virtio-net-pci,netdev=n,romfile=",
	)...)
	qemu.Dir, qemu.Stdout, qemu.Stderr = image, os.Stdout, os.Stderr
	qemu.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return qemu, qemu.Start()
}

// connect logs a user in.
func connect(ctx context.Context, user string) (*ssh.Client, error) {
	private, err := os.ReadFile(filepath.Join(image, "key"))
	public, publicErr := os.ReadFile(filepath.Join(image, "host.pub"))
	if err := errors.Join(err, publicErr); err != nil {
		return nil, err
	}
	key, err := ssh.ParsePrivateKey(private)
	hostKey, _, _, _, hostErr := ssh.ParseAuthorizedKey(public)
	if err := errors.Join(err, hostErr); err != nil {
		return nil, err
	}
	address := fmt.Sprintf("127.0.0.1:%d", *port)
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	// QEMU accepts even while the guest is down.
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	c, channels, requests, err := ssh.NewClientConn(conn, address, &ssh.ClientConfig{
		User: user, Auth: []ssh.AuthMethod{ssh.PublicKeys(key)},
		HostKeyCallback: ssh.FixedHostKey(hostKey), HostKeyAlgorithms: []string{hostKey.Type()},
	})
	if err != nil {
		return nil, err
	}
	return ssh.NewClient(c, channels, requests), conn.SetDeadline(time.Time{})
}
