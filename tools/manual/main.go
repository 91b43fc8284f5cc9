// Command manual writes the parts of the manual that follow from the code: man
// pages and completions from the commands, and the configuration's reference
// and schema from its types.
package main

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"time"
)

func main() {
	docs := flag.String("docs", "", "write the reference and the schema into this `folder`")
	share := flag.String("share", "", "write man pages and completions into this `folder`")
	version := flag.String("version", "", "the `version` in the man pages")
	seconds := flag.Int64("time", 0, "their date, in `seconds` since 1970")
	flag.Parse()
	var err error
	switch {
	case *docs != "":
		err = writeDocs(*docs)
	case *share != "":
		err = writeShare(*share, *version, time.Unix(*seconds, 0).UTC())
	default:
		flag.Usage()
		os.Exit(2)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "manual:", err)
		os.Exit(1)
	}
}

func writeDocs(dir string) error {
	files, err := configDocs(filepath.Join("internal", "contract", "config"))
	if err != nil {
		return err
	}
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(dir, name), content, 0o644); err != nil {
			return err
		}
	}
	return nil
}
