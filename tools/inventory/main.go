// Command inventory lists what a built kelp carries: the licences of its Go
// modules, or a bill of materials in CycloneDX. It asks the programs themselves
// which modules they link, so the list cannot drift from the build.
package main

import (
	"bytes"
	"flag"
	"fmt"
	"os"
	"time"
)

func main() {
	licenses := flag.String("licenses", "", "write the Go modules' licences to this `file`")
	sbom := flag.String("sbom", "", "write a bill of materials to this `file`")
	file := flag.String("file", "", "the packed `kelp` that the bill is for")
	version := flag.String("version", "", "its `version`")
	seconds := flag.Int64("time", 0, "its date, in `seconds` since 1970")
	flag.Parse()
	if flag.NArg() != 2 || (*licenses == "") == (*sbom == "") {
		fmt.Fprintln(os.Stderr, "usage: inventory -licenses FILE|-sbom FILE [FLAGS] PROGRAM PAYLOAD")
		os.Exit(2)
	}
	var out bytes.Buffer
	modules, err := linkedModules(flag.Arg(0), flag.Arg(1))
	if err == nil && *sbom != "" {
		err = writeBill(&out, release{*file, *version, flag.Arg(1), time.Unix(*seconds, 0)}, modules)
	} else if err == nil {
		writeLicenses(&out, modules)
	}
	if err == nil {
		err = os.WriteFile(*licenses+*sbom, out.Bytes(), 0o644)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "inventory:", err)
		os.Exit(1)
	}
}
