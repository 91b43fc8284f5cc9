package main

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"
	"github.com/spf13/pflag"
)

// writeManPages writes a page for cmd, and one for each command below it.
func writeManPages(cmd *cobra.Command, header doc.GenManHeader, dir string) error {
	for _, child := range cmd.Commands() {
		if !child.IsAvailableCommand() {
			continue
		}
		if err := writeManPages(child, header, dir); err != nil {
			return err
		}
	}
	var page bytes.Buffer
	if err := doc.GenMan(cmd, &header, &page); err != nil {
		return err
	}
	name := strings.ReplaceAll(cmd.CommandPath(), " ", "-") + "." + header.Section
	return os.WriteFile(filepath.Join(dir, name), []byte(listOptions(page.String(), cmd)), 0o644)
}

// manOption is an option as cobra writes it: a paragraph with its names and its
// default, a tab, and its meaning.
var manOption = regexp.MustCompile(`(?m)^(?:\.PP\n)?((?:\\fB-\w\\fP, )?\\fB--([\w-]+)\\fP).*\n\t(.*)$`)

// listOptions gives each option a line of its own, spelled as in --help. man
// would fill cobra's paragraph, and so run the option into its meaning.
func listOptions(page string, cmd *cobra.Command) string {
	return manOption.ReplaceAllStringFunc(page, func(paragraph string) string {
		match := manOption.FindStringSubmatch(paragraph)
		names, flag, meaning := strings.ReplaceAll(match[1], "-", `\-`), cmd.Flag(match[2]), match[3]
		if value, _ := pflag.UnquoteUsage(flag); value != "" {
			names += ` \fI` + value + `\fP`
		}
		if !slices.Contains([]string{"", "0", "0s", "false", "[]"}, flag.DefValue) {
			meaning += " (default " + flag.DefValue + ")"
		}
		return fmt.Sprintf(".TP\n%s\n\\&%s", names, meaning)
	})
}
