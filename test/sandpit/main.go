// Sandpit holds a test host open, with an ordinary user and a registry of the
// test images, for trying kelp by hand. It prints how to run commands there,
// and removes everything when it is stopped.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"kelp/test/images"
	"kelp/test/registry"
	"kelp/test/testhost"
)

func main() {
	kelp := flag.String("kelp", "bin/kelp", "the `program` to keep up to date in the user's ~/bin")
	subIDs := flag.Int("subids", 65536, "how many subordinate IDs the user has, or -1 for none")
	link := flag.String("link", "", "a `path` to link to the script that runs commands as the user")
	life := flag.Duration("for", time.Hour, "stop by itself after this long")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, *life)
	defer cancel()
	if err := run(ctx, *kelp, *link, *subIDs); err != nil {
		fmt.Fprintln(os.Stderr, "sandpit:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, kelp, link string, subIDs int) (err error) {
	if kelp, err = filepath.Abs(kelp); err != nil {
		return err
	}
	n, err := testhost.NewNetwork(testhost.Options{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, n.Close()) }()
	h, err := n.AddHost("laptop")
	if err != nil {
		return err
	}
	u, err := h.AddUser("ann", testhost.UserOptions{SubIDs: subIDs})
	if err != nil {
		return err
	}
	r, err := registry.Start(ctx, n)
	if err != nil {
		return err
	}
	var refs []string
	for _, im := range images.All {
		if err := r.Push(ctx, im); err != nil {
			return err
		}
		refs = append(refs, r.TLS+"/"+im.Name)
	}
	archive, err := images.Server.Archive(ctx, images.DockerArchive, "localhost/server:1")
	if err != nil {
		return err
	}
	config := fmt.Sprintf("apiVersion: kelp/v1\nimages:\n  registries:\n    %s: {ca: ca.crt}\n    %s: {ca: ca.crt}\n    %s: {plainHTTP: true}\n",
		r.TLS, r.Private, r.Plain)
	enter := filepath.Join(n.Dir(), "enter")
	if err := errors.Join(
		u.CopyFile(archive, "server.tar"),
		u.WriteFile("ca.crt", r.CA, 0o644),
		u.WriteFile("kelp.yaml", config, 0o644),
		u.WriteFile("bin/.keep", "", 0o644),
		os.WriteFile(enter, []byte(enterScript(u, kelp)), 0o700),
	); err != nil {
		return err
	}
	if link != "" {
		if err := os.Symlink(enter, link); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, os.Remove(link)) }()
		enter = link
	}
	fmt.Printf(`User %[1]s (UID %[2]d, home %[3]s) is on host %[4]s.
  %[5]s kelp up --config kelp.yaml    runs a command as the user; alone, a shell
  %[5]s --root ps axf                 runs one as the host's root
  kill %[6]d                          removes everything
Images: %[7]s
They are also on %[8]s (plain) and %[9]s (%[10]s:%[11]s); ~/server.tar holds localhost/server:1.
`, u.Name, u.UID, u.Home, h.IPv4, enter, os.Getpid(), strings.Join(refs, " "), r.Plain, r.Private, registry.Username, r.Password)
	<-ctx.Done()
	return nil
}

func enterScript(u *testhost.User, kelp string) string {
	quote := func(words ...string) string {
		var quoted []string
		for _, w := range words {
			quoted = append(quoted, "'"+strings.ReplaceAll(w, "'", `'\''`)+"'")
		}
		return strings.Join(quoted, " ")
	}
	return fmt.Sprintf(`#!/bin/sh -e
enter='nsenter --target %[1]d --mount --net --pid --uts --ipc'
if [ "$1" = --root ]; then shift; exec $enter "$@"; fi
if [ -e %[2]s ]; then install --compare -o %[4]d -g %[5]d %[2]s %[3]s; fi
[ $# != 0 ] || set -- bash
exec $enter setpriv --reuid %[4]d --regid %[5]d --clear-groups env -i -C %[6]s TERM="$TERM" %[7]s "$@"
`, u.Host.InitPID(), quote(kelp), quote(u.Path("bin/kelp")), u.UID, u.GID, quote(u.Home), quote(u.Env...))
}
