package supervise

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"time"
)

const (
	tailSize = 4 << 10
	// maxCrash bounds the first line of a crash, and crashStatus is the exit
	// status that Go gives one.
	maxCrash, crashStatus = 1 << 10, 2
	// drainTime bounds the wait for output that a process's own children hold open.
	drainTime = time.Second
	// FatalPrefix starts the message with which one of kelp's programs gives up.
	FatalPrefix = "fatal: "
)

// Output carries a process's output to its log, and keeps the end of it.
type Output struct {
	r, w *os.File
	done chan struct{}
	tail []byte
	// crash is the first line of Go's last trace, which may be longer than tail.
	crash string
}

// Capture starts copying to log whatever is written to File.
func Capture(log io.Writer) (*Output, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	o := &Output{r: r, w: w, done: make(chan struct{}), tail: []byte("\n")}
	go func() {
		defer close(o.done)
		buf := make([]byte, 16<<10)
		for {
			n, err := r.Read(buf)
			if err != nil {
				return
			}
			_, _ = log.Write(buf[:n])
			o.keep(buf[:n])
		}
	}()
	return o, nil
}

func (o *Output) keep(p []byte) {
	o.tail = append(o.tail, p...)
	if i := max(bytes.LastIndex(o.tail, []byte("\npanic: ")), bytes.LastIndex(o.tail, []byte("\nfatal error: "))); i >= 0 {
		line, _, _ := bytes.Cut(o.tail[i+1:], []byte("\n"))
		o.crash = string(line[:min(len(line), maxCrash)])
	}
	if extra := len(o.tail) - tailSize; extra > 0 {
		o.tail = o.tail[:copy(o.tail, o.tail[extra:])]
	}
}

// File is the end that the process writes to.
func (o *Output) File() *os.File { return o.w }

// Close waits for the rest of the output. Call it once the process has ended.
func (o *Output) Close() {
	o.w.Close()
	_ = o.r.SetReadDeadline(time.Now().Add(drainTime))
	<-o.done
	o.r.Close()
}

// Explain says, after Close, why the process ended.
func (o *Output) Explain(status syscall.WaitStatus) string {
	if status.Signaled() {
		return "signal: " + status.Signal().String()
	}
	reason := fmt.Sprintf("exit status %d", status.ExitStatus())
	if status.ExitStatus() == crashStatus && o.crash != "" {
		return reason + ": " + o.crash
	}
	tail := "\n" + string(bytes.TrimSpace(o.tail))
	if i := strings.LastIndex(tail, "\n"+FatalPrefix); i >= 0 {
		line, _, _ := strings.Cut(tail[i+1+len(FatalPrefix):], "\n")
		return line
	}
	if last := tail[strings.LastIndexByte(tail, '\n')+1:]; last != "" && status.ExitStatus() != 0 {
		reason += ": " + last
	}
	return reason
}

// Fatal reports err as the last words of a supervised process, and returns its
// exit code.
func Fatal(stderr io.Writer, err error) int {
	if err == nil {
		return 0
	}
	_, _ = fmt.Fprintf(stderr, "%s%s\n", FatalPrefix, strings.ReplaceAll(err.Error(), "\n", "; "))
	return 1
}
