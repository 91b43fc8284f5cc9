package asroot

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/shell"
	"kelp/internal/sys/netns"
	"kelp/internal/sys/supervise"
)

// Command is one command line that the account runs for root. The account's process
// gets only pipes and regular files, and never root's terminal or a folder.
type Command struct {
	Args     []string
	Handover Handover
	// Inputs are the files that the command line names, and Logins is Docker's config.json, if any.
	Inputs map[string]io.Reader
	Logins []byte
	// Shown are paths that the account must be able to reach.
	Shown []string
	// Stdin is nil for a command that reads none.
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	Resizes        <-chan shell.Terminal
	// OnResult reads what the process sends. succeeded waits for the process to end.
	OnResult func(result io.Reader, succeeded func() bool) error
}

// passed are the variables that the account gets from root, in upper or lower case.
var passed = []string{"PATH", "LANG", "KELP_CLUSTER", "KELP_HOME", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR"}

// Run runs the command, passes signals on to it, and returns its exit code.
func (a Account) Run(c Command) (code int, err error) {
	done := make(chan struct{})
	// The thread gets a mount namespace and a keyring for the process, and ends with it.
	netns.Go(func() {
		defer close(done)
		if err = a.show(c.Shown); err == nil {
			_, _ = unix.KeyctlInt(unix.KEYCTL_JOIN_SESSION_KEYRING, 0, 0, 0, 0) // With no keyrings, root has none to keep.
			code, err = a.run(c)
		}
	})
	<-done
	return code, err
}

func (a Account) run(c Command) (int, error) {
	cmd := exec.Command("/proc/self/exe", append([]string{Entry}, c.Args...)...)
	cmd.Args[0], cmd.Dir = "kelp", "/"
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGTERM, Credential: &syscall.Credential{Uid: uint32(a.UID), Gid: uint32(a.GID)}}
	cmd.Env = append(slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return !slices.Contains(passed, strings.ToUpper(name))
	}), "HOME="+Home, "USER="+Name, servingVariable+"=1", fmt.Sprint("REGISTRY_AUTH_FILE=/proc/self/fd/", fdLogins))
	// Since these are no files, the process gets pipes.
	cmd.Stdout, cmd.Stderr = struct{ io.Writer }{c.Stdout}, struct{ io.Writer }{c.Stderr}
	result, files, err := c.handOver(cmd)
	if err != nil {
		return 0, err
	}
	defer result.Close()

	signals := make(chan os.Signal, 4)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) {
		signal.Notify(signals, syscall.SIGHUP)
	}
	defer signal.Stop(signals)
	supervise.CloseInheritedOnExec()
	if err := cmd.Start(); errors.Is(err, os.ErrPermission) {
		return 0, fmt.Errorf("the account %s cannot run the kelp file (%w); let everyone read and run it, with chmod 755", Name, err)
	} else if err != nil {
		return 0, err
	}
	for _, f := range files.theirs {
		f.Close()
	}
	ended, received := make(chan struct{}), make(chan error, 1)
	var waitErr error
	go func() {
		defer close(ended)
		waitErr = cmd.Wait()
	}()
	go func() {
		defer result.Close()
		received <- c.OnResult(result, func() bool { <-ended; return waitErr == nil })
	}()
	for {
		select {
		case s := <-signals:
			_ = cmd.Process.Signal(s) // It may just have ended.
		case <-ended:
			if code := cmd.ProcessState.ExitCode(); code >= 0 {
				return code, cmp.Or(<-received, files.failure())
			}
			return 0, waitErr
		}
	}
}

// handOver gives cmd its descriptors, and returns root's end of the result.
func (c Command) handOver(cmd *exec.Cmd) (result *os.File, _ *pipes, _ error) {
	files := &pipes{failed: make(chan error, 1)}
	if c.Stdin != nil {
		cmd.Stdin = files.from(c.Stdin)
	}
	result, theirs := files.pipe()
	files.theirs = append(files.theirs, theirs)
	sizes, resized := io.Pipe()
	if c.Resizes != nil {
		go func() {
			for size := range c.Resizes {
				_ = resizeFormat.Write(resized, size) // The process may have ended.
			}
		}()
	}
	cmd.ExtraFiles = []*os.File{nil, files.from(sizes), theirs, files.inMemory("logins", c.Logins)}
	c.Handover.Files = map[string]int{}
	for name, input := range c.Inputs {
		f, _ := input.(*os.File)
		if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
			f = files.from(input)
		}
		c.Handover.Files[name], cmd.ExtraFiles = fdHandover+len(cmd.ExtraFiles), append(cmd.ExtraFiles, f)
	}
	cmd.ExtraFiles[0] = files.from(handoverFormat.Input(c.Handover))
	return result, files, files.failure()
}

// pipes makes the files that the account's process gets, and keeps the first failure.
type pipes struct {
	theirs []*os.File
	failed chan error
}

func (p *pipes) fail(err error) {
	if err != nil {
		select {
		case p.failed <- err:
		default:
		}
	}
}

func (p *pipes) failure() error {
	select {
	case err := <-p.failed:
		return err
	default:
		return nil
	}
}

func (p *pipes) pipe() (r, w *os.File) {
	r, w, err := os.Pipe()
	p.fail(err)
	return r, w
}

// from returns a pipe that has what source does.
func (p *pipes) from(source io.Reader) *os.File {
	r, w := p.pipe()
	p.theirs = append(p.theirs, r)
	go func() {
		defer w.Close()
		// The process need not read to the end.
		if _, err := io.Copy(w, source); !errors.Is(err, syscall.EPIPE) {
			p.fail(err)
		}
	}()
	return r
}

// inMemory returns a file that can be opened again, and is never on disk.
func (p *pipes) inMemory(name string, data []byte) *os.File {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC)
	p.fail(err)
	f := os.NewFile(uintptr(fd), name)
	_, err = f.Write(data)
	p.fail(err)
	p.theirs = append(p.theirs, f)
	return f
}
