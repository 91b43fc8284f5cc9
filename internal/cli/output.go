package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"
	"golang.org/x/term"
)

// format is the value of --output.
type format struct{ json bool }

func addFormat(cmd *cobra.Command) *format {
	f := &format{}
	cmd.Flags().VarP(f, "output", "o", "text or json")
	_ = cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions([]string{"text", "json"}, cobra.ShellCompDirectiveNoFileComp))
	return f
}

func (*format) Type() string { return "format" }

func (f *format) String() string {
	if f.json {
		return "json"
	}
	return "text"
}

func (f *format) Set(value string) error {
	if value != "text" && value != "json" {
		return errors.New("want text or json")
	}
	f.json = value == "json"
	return nil
}

// print writes data as JSON, or lets text lay it out in tab-separated columns.
func (f *format) print(out io.Writer, data any, text func(io.Writer)) error {
	if f.json {
		encoder := json.NewEncoder(out)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		return encoder.Encode(data)
	}
	var laidOut strings.Builder
	table := tabwriter.NewWriter(&laidOut, 0, 0, 2, ' ', 0)
	text(table)
	_ = table.Flush() // It writes to memory.
	_, err := io.WriteString(out, fit(out, laidOut.String()))
	return err
}

// printf is for output whose failure nothing could be done about.
func printf(w io.Writer, format string, args ...any) { _, _ = fmt.Fprintf(w, format, args...) }

// terminal returns the descriptor of a stream that is a terminal.
func terminal(stream any) (fd int, ok bool) {
	f, ok := stream.(*os.File)
	if !ok || !term.IsTerminal(int(f.Fd())) {
		return 0, false
	}
	return int(f.Fd()), true
}
