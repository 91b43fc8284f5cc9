package cli

import (
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/term"
)

// progress shows the steps of an operation. On a terminal, the steps under way
// share one live line; elsewhere each prints a plain line as it begins.
type progress struct {
	out  io.Writer
	fd   int
	live bool

	mu      sync.Mutex
	active  []string
	details map[string]func() string
	frame   int
	redraws *time.Timer
}

var spinner = []rune("⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏")

const (
	clearLine  = "\r\x1b[K"
	frameEvery = 100 * time.Millisecond
	// detailEvery is how often a step says how far it is, where no line is live.
	detailEvery = 5 * time.Second
)

func newProgress(out io.Writer) *progress {
	fd, live := terminal(out)
	return &progress{details: map[string]func() string{}, out: out, fd: fd, live: live && os.Getenv("TERM") != "dumb"}
}

func (p *progress) Step(name string) (done func()) {
	if !p.live {
		p.say(name + "...")
		return func() {}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.active = append(p.active, name)
	p.draw()
	began := time.Now()
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.active = slices.DeleteFunc(p.active, func(n string) bool { return n == name })
		printf(p.out, "%s✓ %s (%.1fs)\n", clearLine, name, time.Since(began).Seconds())
		p.draw()
	}
}

// Detail has a step say how far it has come, until stop is called.
func (p *progress) Detail(step string, detail func() string) (stop func()) {
	if !p.live {
		ticks, stopped := time.NewTicker(detailEvery), make(chan struct{})
		go func() {
			defer ticks.Stop()
			for {
				select {
				case <-ticks.C:
					p.say(step + ": " + detail())
				case <-stopped:
					return
				}
			}
		}()
		return func() { stopped <- struct{}{} }
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.details[step] = detail
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.details, step)
	}
}

func (p *progress) Note(text string) { p.say("Note: " + text) }

// say prints a line that stays.
func (p *progress) say(text string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	text = fit(p.out, text)
	if len(p.active) > 0 {
		text = clearLine + text
	}
	printf(p.out, "%s\n", text)
	p.draw()
}

// draw paints the live line, and has it painted again while there is one.
func (p *progress) draw() {
	if p.redraws != nil {
		p.redraws.Stop()
	}
	if len(p.active) == 0 {
		return
	}
	steps := slices.Clone(p.active)
	for i, step := range steps {
		if detail := p.details[step]; detail != nil {
			steps[i] += ": " + detail()
		}
	}
	line := []rune(string(spinner[p.frame%len(spinner)]) + " " + strings.Join(steps, ", "))
	// A line that wraps could not be cleared.
	if width, _, err := term.GetSize(p.fd); err == nil && width > 1 {
		line = line[:min(len(line), width-1)]
	}
	printf(p.out, "%s%s", clearLine, string(line))
	p.redraws = time.AfterFunc(frameEvery, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.frame++
		p.draw()
	})
}

// close marks the steps that never finished.
func (p *progress) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, name := range p.active {
		printf(p.out, "%s✗ %s\n", clearLine, name)
	}
	p.active = nil
	p.draw()
}
