// Command pack appends a folder to a program as its payload.
package main

import (
	"errors"
	"fmt"
	"os"

	"kelp/internal/host/payload"
)

func main() {
	if len(os.Args) != 4 {
		fmt.Fprintln(os.Stderr, "usage: pack PROGRAM FOLDER OUTPUT")
		os.Exit(2)
	}
	if err := pack(os.Args[1], os.Args[2], os.Args[3]); err != nil {
		fmt.Fprintln(os.Stderr, "pack:", err)
		os.Exit(1)
	}
}

func pack(program, folder, output string) error {
	in, err := os.Open(program)
	if err != nil {
		return err
	}
	defer in.Close()
	out, err := os.OpenFile(output+".partial", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o755)
	if err != nil {
		return err
	}
	if err := errors.Join(payload.Pack(out, in, os.DirFS(folder)), out.Close()); err != nil {
		return err
	}
	return os.Rename(out.Name(), output)
}
