// Package ready lets a supervised process tell its supervisor how its start
// goes. The supervisor passes a pipe and names it in the environment.
//
// The process writes lines. One that starts with WaitingPrefix says what it
// waits for. The first other line means ready, and its text, if any, is a caveat.
// From then on, its health checks say how it is.
package ready

import (
	"context"
	"os"
	"strconv"
	"strings"
	"syscall"

	"kelp/internal/sys/health"
)

const (
	// Env names the variable that holds the pipe's descriptor.
	Env           = "KELP_READY_FD"
	WaitingPrefix = "-"
	maxLine       = 1000
)

// Pipe is the process's end. Without a supervisor it is nil, and does nothing.
type Pipe struct {
	file   *os.File
	health health.Server
}

// Claim takes the supervisor's pipe, so that no child inherits it. Call it
// before starting any process.
func Claim() *Pipe {
	fd, err := strconv.Atoi(os.Getenv(Env))
	if err != nil {
		return nil
	}
	_ = os.Unsetenv(Env)
	syscall.CloseOnExec(fd)
	return &Pipe{file: os.NewFile(uintptr(fd), "ready")}
}

// ServeHealth starts to answer the keeper, on a socket in folder.
func (p *Pipe) ServeHealth(folder, process string) error {
	if p == nil {
		return nil
	}
	return p.health.Listen(folder, process)
}

// AddCheck adds to what the process looks at when kelp status asks, which it
// does once the process is ready. The arguments are those of a health.Check.
func (p *Pipe) AddCheck(subject string, run func(context.Context) health.Report) {
	if p != nil {
		p.health.Add(health.Check{Subject: subject, Run: run})
	}
}

// Waiting says what the process is waiting for.
func (p *Pipe) Waiting(cause string) { p.send(WaitingPrefix + cause) }

// Ready says that the process can serve.
func (p *Pipe) Ready() { p.ReadyBut("") }

// ReadyBut is Ready with something that the user should know.
func (p *Pipe) ReadyBut(caveat string) {
	if p.send(caveat); p != nil {
		p.file.Close()
	}
}

func (p *Pipe) send(line string) {
	if p != nil {
		// A supervisor that has stopped listening needs no answer.
		_, _ = p.file.WriteString(strings.ReplaceAll(line[:min(len(line), maxLine)], "\n", "; ") + "\n")
	}
}
