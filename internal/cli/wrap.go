package cli

import (
	"io"
	"regexp"
	"strings"
	"unicode/utf8"

	"golang.org/x/term"
)

// fit wraps text to the width of out, if that is a terminal.
func fit(out io.Writer, text string) string {
	fd, ok := terminal(out)
	if !ok {
		return text
	}
	width, _, err := term.GetSize(fd)
	if err != nil {
		return text
	}
	return wrap(text, width)
}

// lead is what stands before a note's text, or before a table's last column.
var lead = regexp.MustCompile(`^(?:Note: |.*\S {2,}| {8,})`)

// wrap breaks notes and last columns between words, and keeps them aligned.
// Other lines may be commands to copy, and stay whole.
func wrap(text string, width int) string {
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		head := lead.FindString(line)
		indent := utf8.RuneCountInString(head)
		if indent == 0 || indent > width/2 || utf8.RuneCountInString(line) <= width {
			continue
		}
		column, gap := indent, ""
		for word := range strings.FieldsSeq(line[len(head):]) {
			size := utf8.RuneCountInString(word)
			if column += len(gap) + size; column > width && gap != "" {
				column, gap = indent+size, "\n"+strings.Repeat(" ", indent)
			}
			head, gap = head+gap+word, " "
		}
		lines[i] = head
	}
	return strings.Join(lines, "\n")
}
