//go:build e2e

package e2e

import (
	"io"
	"os"
	"syscall"

	"github.com/containerd/console"

	"kelp/test/testhost"
)

// useShell checks that a command gives an interactive shell, with a terminal
// of the right size, and passes on its exit code.
func (s terminal) useShell(command string) {
	s.t.Helper()
	shell, press := s.startOnTerminal(command)
	shell.await("# ")
	press("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.1; done; echo on $(tty)\r")
	shell.await("on /dev/pts/")
	press("exit 4\r")
	if code := shell.wait(); code != 4 {
		s.t.Errorf("$ %s\n%s\nexit %d, want 4", command, shell.output(), code)
	}
}

// startOnTerminal is start with a pseudo-terminal, and returns its keyboard too.
func (s terminal) startOnTerminal(script string) (job, func(keys string)) {
	s.t.Helper()
	screen, path, err := console.NewPty()
	check(s.t, err)
	s.t.Cleanup(func() { screen.Close() })
	check(s.t, screen.Resize(console.WinSize{Height: 40, Width: 120}))
	tty, err := os.OpenFile(path, os.O_RDWR|syscall.O_NOCTTY, 0)
	check(s.t, err)
	defer tty.Close()
	j := s.with("TERM=xterm").startWith(script, nil, func(cmd *testhost.Cmd) {
		cmd.Stdin, cmd.Stdout, cmd.Stderr = tty, tty, tty
		cmd.SysProcAttr.Setctty = true
	})
	log, err := os.OpenFile(j.log, os.O_WRONLY, 0)
	check(s.t, err)
	go func() {
		defer log.Close()
		_, _ = io.Copy(log, screen) // ends with an error when the terminal closes
	}()
	return j, func(keys string) {
		_, err := io.WriteString(screen, keys)
		check(s.t, err)
	}
}
