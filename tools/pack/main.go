// Command pack appends a folder to a program as its payload.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"

	"github.com/klauspost/compress/zstd"

	"kelp/internal/payload"
)

func main() {
	level := flag.Int("level", 3, "zstd level")
	flag.Parse()
	if flag.NArg() != 3 {
		fmt.Fprintln(os.Stderr, "usage: pack [-level N] PROGRAM FOLDER OUTPUT")
		os.Exit(2)
	}
	if err := pack(flag.Arg(0), flag.Arg(1), flag.Arg(2), zstd.EncoderLevelFromZstd(*level)); err != nil {
		fmt.Fprintln(os.Stderr, "pack:", err)
		os.Exit(1)
	}
}

func pack(program, folder, output string, level zstd.EncoderLevel) error {
	in, err := os.Open(program)
	if err != nil {
		return err
	}
	defer in.Close()
	out, err := os.OpenFile(output+".partial", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o755)
	if err != nil {
		return err
	}
	if err := errors.Join(payload.Pack(out, in, os.DirFS(folder), level), out.Close()); err != nil {
		return err
	}
	return os.Rename(out.Name(), output)
}
