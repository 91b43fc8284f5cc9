package asroot

import (
	"fmt"
	"io"
	"os"
	"syscall"

	"kelp/internal/contract/config"
	"kelp/internal/contract/shell"
	"kelp/internal/sys/wire"
)

// Entry is the first argument of a process that must call Receive. Root's command line follows it.
const Entry = "internal-for-root"

// servingVariable is set for the account's processes.
const servingVariable = "KELP_FOR_ROOT"

// The descriptors that the account's process starts with, after the standard three.
const (
	fdHandover = iota + 3
	fdResizes
	fdResult
	fdLogins
	firstFile
)

// Handover is what the account's process gets in place of root's surroundings.
type Handover struct {
	// Dir and Home are root's, for the paths on the command line.
	Dir, Home string
	// Config is the file of --config, as root has read it.
	Config *config.Config
	// Files has the descriptor of each other file that the command line names.
	Files map[string]int
	// Output is the file in which root keeps the result, if it is to be one.
	Output string
	// Typed is set if root's input is a terminal, and Terminal if a shell is to have one.
	Typed    bool
	Terminal *shell.Terminal
}

var (
	handoverFormat = wire.Format[Handover]{MaxBytes: 32 << 20}
	resizeFormat   = wire.Format[shell.Terminal]{MaxBytes: 4 << 10}
)

// Serving reports whether this process acts for root, who may then use the cluster's ports.
func Serving() bool { return os.Getenv(servingVariable) != "" }

// Receive reads the handover, in a process that Run has started.
func Receive() (*Handover, error) {
	h, err := handoverFormat.Read(os.NewFile(fdHandover, "handover"))
	if err != nil {
		return nil, fmt.Errorf("this command is started by root's kelp: %w", err)
	}
	for fd := fdHandover; fd < firstFile+len(h.Files); fd++ {
		syscall.CloseOnExec(fd)
	}
	return &h, nil
}

// Open returns a file that root has opened, or nil. It may be called once for each.
func (h *Handover) Open(name string) *os.File {
	if h == nil || h.Files[name] == 0 {
		return nil
	}
	defer delete(h.Files, name)
	return os.NewFile(uintptr(h.Files[name]), name)
}

// Send gives root the command's one result: a snapshot, a report or a kubeconfig.
func (*Handover) Send(fill func(io.Writer) error) error {
	result := os.NewFile(fdResult, "result")
	defer result.Close()
	return fill(result)
}

// Resizes has each new size of root's terminal.
func (*Handover) Resizes() <-chan shell.Terminal {
	sizes := make(chan shell.Terminal)
	go func() {
		for from := resizeFormat.NewReader(os.NewFile(fdResizes, "resizes")); ; {
			size, err := from.Read()
			if err != nil {
				return
			}
			sizes <- size
		}
	}()
	return sizes
}
