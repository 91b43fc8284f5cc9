package main

import (
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/cobra/doc"

	"kelp/internal/cli"
)

// writeShare lays its files out as they are below /usr/share.
func writeShare(dir, version string, date time.Time) error {
	// It would show as the default of --name.
	errs := []error{os.Unsetenv("KELP_CLUSTER")}
	folder := func(name string) string {
		path := filepath.Join(dir, name)
		errs = append(errs, os.MkdirAll(path, 0o755))
		return path
	}
	root := cli.Tree()
	root.DisableAutoGenTag = true
	header := doc.GenManHeader{Section: "1", Date: &date, Source: "kelp " + version, Manual: "kelp manual"}
	err := errors.Join(
		writeManPages(root, header, folder("man/man1")),
		root.GenBashCompletionFileV2(folder("bash-completion/completions")+"/kelp", true),
		root.GenZshCompletionFile(folder("zsh/site-functions")+"/_kelp"),
		root.GenFishCompletionFile(folder("fish/vendor_completions.d")+"/kelp.fish", true),
	)
	return errors.Join(append(errs, err)...)
}
