package supervise

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"syscall"
	"time"
)

const (
	tailSize = 4 << 10
	// maxLine bounds a line that is quoted, and crashStatus is the exit status
	// that Go gives a crash.
	maxLine, crashStatus = 1 << 10, 2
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
	// partial is the start of a line that has not ended yet.
	partial []byte
	// crash is the first line of Go's last trace, which may be longer than tail.
	crash string
	// last is the last line that is no part of a trace, and earlier the one before it.
	last, earlier string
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
				o.endLine()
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
	for piece := range bytes.Lines(p) {
		o.partial = append(o.partial, piece[:min(len(piece), maxLine-len(o.partial))]...)
		if bytes.HasSuffix(piece, []byte("\n")) {
			o.endLine()
		}
	}
	if extra := len(o.tail) - tailSize; extra > 0 {
		o.tail = o.tail[:copy(o.tail, o.tail[extra:])]
	}
}

var (
	crashLine = regexp.MustCompile(`^(panic|fatal error|SIG[A-Z]+): `)
	// In a trace, the line with a file and a number follows that with its function.
	frameLine     = regexp.MustCompile(`^\t\S+:\d+`)
	goroutineLine = regexp.MustCompile(`^(goroutine \d+ |\.\.\..* elided)`)
)

func (o *Output) endLine() {
	line := strings.TrimRight(string(o.partial), " \r\n")
	o.partial = o.partial[:0]
	switch {
	case line == "" || goroutineLine.MatchString(line):
	case frameLine.MatchString(line):
		o.last = o.earlier
	default:
		o.earlier, o.last = o.last, line
		if crashLine.MatchString(line) {
			o.crash = line
		}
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
	if o.last != "" && status.ExitStatus() != 0 {
		reason += ": " + o.last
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
