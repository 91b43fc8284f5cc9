// Package nft runs the nft program in the caller's network namespace. It
// splits long scripts, because a user namespace cannot enlarge the netlink
// socket's buffer, and most hosts leave that at 212992 bytes.
package nft

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strings"
)

// Upper bounds, in bytes, on what the kernel is sent for one command and for
// one element, and on one transaction.
const (
	commandSize = 1024
	elementSize = 160
	batchSize   = 200_000
)

// Script is a list of nft commands. It is one transaction if it fits in one,
// and otherwise several, in order.
type Script struct {
	batches []string
	last    []byte
	size    int
}

// Add appends one command. Its arguments must never be text from a user.
func (s *Script) Add(format string, args ...any) {
	s.append(commandSize, fmt.Sprintf(format, args...))
}

// AddElements adds elements to a set or map, named as "FAMILY TABLE NAME".
func (s *Script) AddElements(set string, elements []string) {
	for part := range slices.Chunk(elements, 256) {
		s.append(commandSize+len(part)*elementSize, "add element "+set+" { "+strings.Join(part, ", ")+" }")
	}
}

// Break starts a new transaction.
func (s *Script) Break() {
	if s.size > 0 {
		s.batches = append(s.batches, string(s.last))
		s.last, s.size = nil, 0
	}
}

func (s *Script) append(size int, command string) {
	if s.size+size > batchSize {
		s.Break()
	}
	s.last = append(append(s.last, command...), '\n')
	s.size += size
}

// Batches returns the text of each transaction.
func (s *Script) Batches() []string {
	if s.size == 0 {
		return s.batches
	}
	return append(slices.Clip(s.batches), string(s.last))
}

// Run runs the script and stops at the first transaction that fails.
func (s *Script) Run(ctx context.Context) error {
	for _, batch := range s.Batches() {
		if _, err := run(ctx, batch, "-f", "-"); err != nil {
			return err
		}
	}
	return nil
}

// Tables lists the names of the tables of the inet family.
func Tables(ctx context.Context) ([]string, error) {
	out, err := run(ctx, "", "list", "tables", "inet")
	if err != nil {
		return nil, err
	}
	var names []string
	for line := range strings.Lines(out) {
		if name, ok := strings.CutPrefix(strings.TrimSpace(line), "table inet "); ok {
			names = append(names, name)
		}
	}
	return names, nil
}

func run(ctx context.Context, input string, args ...string) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "nft", args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(input), &stdout, &stderr
	if err := cmd.Run(); err != nil {
		return "", fmt.Errorf("nft: %w: %.1000s", err, bytes.TrimSpace(stderr.Bytes()))
	}
	return stdout.String(), nil
}
