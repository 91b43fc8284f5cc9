package shellserver

import (
	"fmt"
	"os"
	"os/exec"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/shell"
)

const linger = time.Second

// ends are the server's ends of a command's streams.
type ends struct {
	input    *os.File
	outputs  map[shell.Kind]*os.File
	terminal bool
	// theirs are the command's ends, and ours all the others.
	theirs, ours []*os.File
	expired      atomic.Bool
}

func (e *ends) attachPipes(cmd *exec.Cmd) error {
	for i := range 3 {
		ours, theirs, err := os.Pipe()
		if err != nil {
			return err
		}
		if i == 0 {
			ours, theirs = theirs, ours
		}
		e.ours, e.theirs = append(e.ours, ours), append(e.theirs, theirs)
	}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = e.theirs[0], e.theirs[1], e.theirs[2]
	e.input, e.outputs = e.ours[0], map[shell.Kind]*os.File{shell.KindStdout: e.ours[1], shell.KindStderr: e.ours[2]}
	return nil
}

func (e *ends) attachTerminal(cmd *exec.Cmd, t shell.Terminal) error {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		return err
	}
	e.ours = append(e.ours, master)
	var number uint32
	if err := control(master, func(fd int) (err error) {
		if err = unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0); err == nil {
			number, err = unix.IoctlGetUint32(fd, unix.TIOCGPTN)
		}
		return err
	}); err != nil {
		return fmt.Errorf("open a terminal: %w", err)
	}
	slave, err := os.OpenFile(fmt.Sprintf("/dev/pts/%d", number), os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		return err
	}
	e.theirs = append(e.theirs, slave)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = slave, slave, slave
	cmd.SysProcAttr.Setctty = true
	cmd.Env = append(cmd.Env, "TERM="+t.Name)
	e.input, e.outputs, e.terminal = master, map[shell.Kind]*os.File{shell.KindStdout: master}, true
	return resize(master, t)
}

// expire tells the readers of the outputs that the command has ended.
func (e *ends) expire() {
	e.expired.Store(true)
	for _, file := range e.outputs {
		_ = file.SetReadDeadline(time.Now().Add(linger))
	}
}

func (e *ends) close() {
	closeAll(e.theirs)
	closeAll(e.ours)
}

func closeAll(files []*os.File) {
	for _, f := range files {
		f.Close()
	}
}

func resize(master *os.File, t shell.Terminal) error {
	return control(master, func(fd int) error {
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: t.Rows, Col: t.Cols})
	})
}

// control uses f's descriptor without File.Fd, which would switch off deadlines.
func control(f *os.File, use func(fd int) error) error {
	raw, err := f.SyscallConn()
	if err != nil {
		return err
	}
	var useErr error
	if err := raw.Control(func(fd uintptr) { useErr = use(int(fd)) }); err != nil {
		return err
	}
	return useErr
}
