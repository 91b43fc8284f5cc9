package main

import (
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"kelp/internal/cli"
)

// A command starts a span or a line of code, or follows a pipe.
var (
	code    = regexp.MustCompile("(?s)```\\w*\n.*?```|`[^`]+`")
	command = regexp.MustCompile("(?m)(?:^`?|\\| )kelp ([a-z][^`|#\n]*)")
	option  = regexp.MustCompile(`(?:^|[ \[])--([a-z][a-z-]*)`)
)

func TestDocsNameOnlyCommandsAndFlagsThatExist(t *testing.T) {
	pages, err := filepath.Glob(filepath.Join(docsDir, "*.md"))
	check(t, err)
	root, seen := cli.Tree(), 0
	for _, page := range append(pages, "../../README.md") {
		spans := strings.Join(code.FindAllString(string(read(t, page)), -1), "\n")
		for _, match := range command.FindAllStringSubmatch(spans, -1) {
			seen++
			line, _, _ := strings.Cut(match[1], " -- ")
			cmd, _, err := root.Find(strings.Fields(line))
			if err != nil {
				t.Errorf("%s: kelp %s: %v", page, line, err)
				continue
			}
			cmd.InitDefaultHelpFlag()
			for _, flag := range option.FindAllStringSubmatch(line, -1) {
				if !cmd.DisableFlagParsing && cmd.Flag(flag[1]) == nil {
					t.Errorf("%s: %s has no --%s", page, cmd.CommandPath(), flag[1])
				}
			}
		}
	}
	if seen == 0 {
		t.Error("found no command in the docs")
	}
}
