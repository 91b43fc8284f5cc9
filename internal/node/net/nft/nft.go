// Package nft runs the nft program in the caller's network namespace. A
// transaction must fit in the netlink socket's buffer, which nft cannot enlarge
// in a user namespace and which most hosts leave at 212992 bytes; a script that
// does not fit is sent in parts.
package nft

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strings"
)

// Script is a list of nft commands, one on a line.
type Script struct{ text []byte }

// Add appends one command. Its arguments must never be text from a user.
func (s *Script) Add(format string, args ...any) {
	s.text = fmt.Appendf(s.text, format+"\n", args...)
}

// AddElements adds elements to a set or map, named as "FAMILY TABLE NAME". It
// takes several commands for many, since a command is never divided.
func (s *Script) AddElements(set string, elements []string) {
	for part := range slices.Chunk(elements, 256) {
		s.Add("add element %s { %s }", set, strings.Join(part, ", "))
	}
}

// Run runs the script as Feed does.
func (s *Script) Run(ctx context.Context) error {
	if len(s.text) == 0 {
		return nil
	}
	return Feed(ctx, []string{"nft", "-f", "-"}, string(s.text), io.Discard)
}

// Feed gives a script to an nft command that reads one. The script is one
// transaction if it fits in one. Otherwise it is several, in order, up to the
// first that fails.
func Feed(ctx context.Context, command []string, script string, stdout io.Writer) error {
	err := run(ctx, command, script, stdout)
	// The kernel says this before it has looked at any command.
	if err == nil || !strings.Contains(err.Error(), "Could not process rule: Message too long") {
		return err
	}
	first, second, ok := halve(spread(script))
	if !ok {
		return err
	}
	if err := Feed(ctx, command, first, stdout); err != nil {
		return err
	}
	return Feed(ctx, command, second, stdout)
}

func run(ctx context.Context, command []string, input string, stdout io.Writer) error {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(input), stdout, &stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("nft: %w: %.4000s", err, bytes.TrimSpace(stderr.Bytes()))
	}
	return nil
}
