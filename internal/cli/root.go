package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"kelp/internal/contract/config"
	"kelp/internal/host/asroot"
	"kelp/internal/host/cluster"
	"kelp/internal/host/images"
	"kelp/internal/host/kubeconfig"
	"kelp/internal/host/state"
	"kelp/internal/sys/atomicfile"
)

// findHome returns the state folder. For the host's root, KELP_HOME names the account's,
// and root's own holds only what it keeps for itself.
func (a *app) findHome() (state.Home, error) {
	return state.FindHome(func(name string) string {
		if name == "KELP_HOME" && a.isRoot {
			return ""
		}
		return os.Getenv(name)
	})
}

// leaveRoot makes a command that acts on clusters run as the account of package asroot.
func (a *app) leaveRoot(cmd *cobra.Command) {
	own, words := cmd.RunE, strings.Fields(cmd.CommandPath())[1:]
	if own == nil || len(words) == 0 || cmd.HasSubCommands() || words[0] == "version" || words[0] == "completion" {
		return
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := asroot.CheckSudo(); err != nil {
			return err
		} else if words[0] == "service" {
			return errors.New("the service is a unit of a user's own systemd; as root, run kelp up --foreground from a system unit")
		}
		if slices.Contains([]string{"build", "connect", "proxy"}, words[0]) {
			return own(cmd, args) // Root keeps its files, and only the connection to the node is the account's.
		}
		r := &rootCommand{app: a, cmd: cmd, operands: args}
		var err error
		if a.starting[cmd] != nil || words[0] == "doctor" {
			r.account, err = asroot.Ensure(cmd.Context())
		} else if r.account, err = asroot.Find(); errors.Is(err, asroot.ErrNoAccount) {
			return own(cmd, args) // It finds no cluster, and says so.
		}
		if err != nil {
			return err
		}
		return r.run(cmd.Context(), strings.Join(words, " "))
	}
}

// again returns a command that runs kelp with args on the same cluster.
func (a *app) again(ctx context.Context, args ...string) *exec.Cmd {
	if a.named {
		args = append(args, "--name", a.name)
	}
	return exec.CommandContext(ctx, "/proc/self/exe", args...)
}

// sendKubeconfig gives root the cluster's kubeconfig, if this process acts for root and there is one.
func (a *app) sendKubeconfig(c state.Cluster) error {
	if a.forRoot == nil {
		return nil
	}
	data, _ := cluster.Kubeconfig(c)
	return a.forRoot.Send(func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	})
}

// rootCommand is one command of the host's root.
type rootCommand struct {
	*app
	asroot.Command
	cmd      *cobra.Command
	operands []string
	account  asroot.Account
	// own is the cluster's name in root's own state folder.
	own state.Cluster
	// after runs once the account's process has succeeded.
	after func() error
}

func (r *rootCommand) run(ctx context.Context, name string) (err error) {
	if name == "kubectl" {
		r.operands = r.takeName(r.operands)
	}
	if r.own, err = r.cluster(); err != nil {
		return err
	}
	r.Command = asroot.Command{Args: r.args, Stdout: r.Out, Stderr: r.Err, Inputs: map[string]io.Reader{}}
	r.Handover = asroot.Handover{Home: os.Getenv("HOME"), Typed: r.typed()}
	r.Handover.Dir, _ = os.Getwd() // Only a relative path needs it.
	r.OnResult, r.after = func(io.Reader, func() bool) error { return nil }, func() error { return nil }
	if home := os.Getenv("KELP_HOME"); home != "" {
		if home, err = filepath.Abs(home); err == nil {
			r.Shown, err = []string{home}, errors.Join(os.Setenv("KELP_HOME", home), r.account.MakeFolder(home))
		}
		if err != nil {
			return fmt.Errorf("KELP_HOME: %w", err)
		}
	}
	if err := r.prepare(ctx, name); err != nil {
		return err
	}
	if name == "shell" {
		if t, err := r.takeTerminal(ctx); err != nil {
			return err
		} else if t != nil {
			defer t.restore()
			r.Handover.Terminal, r.Resizes = &t.first, t.resizes
		}
	}
	if code, err := r.account.Run(r.Command); err != nil || code != 0 {
		return cmp.Or(err, error(exitCode(code)))
	}
	return r.after()
}

// prepare does root's part of the named command.
func (r *rootCommand) prepare(ctx context.Context, name string) error {
	switch bundle, _ := r.cmd.Flags().GetBool("bundle"); {
	case r.starting[r.cmd] != nil:
		return r.prepareStart(ctx, *r.starting[r.cmd])
	case name == "image load":
		return r.handFiles(ctx, r.operands...)
	case name == "snapshot save":
		r.keepResult(r.operands[0])
		return cluster.CheckDestination(state.Home(cmp.Or(os.Getenv("KELP_HOME"), asroot.Home)), r.operands[0])
	case name == "image save":
		if file, _ := r.cmd.Flags().GetString("output"); file != "" {
			r.keepResult(file)
			return cluster.CheckDestination(state.Home(cmp.Or(os.Getenv("KELP_HOME"), asroot.Home)), file)
		}
	case name == "login create":
		return keepPrivate(r.Out)
	case bundle:
		r.keepResult(bundleName(r.own, time.Now()))
	case name == "shell" || name == "builder connect" || name == attachCommand:
		r.Stdin = r.In
	case name == "delete":
		r.prepareDelete(ctx)
	case name == "rotate":
		if r.Handover.Typed {
			r.Stdin = r.In
		}
		r.onKubeconfig(func(e kubeconfig.Entry, _ func() bool) error {
			return kubeconfig.Refresh(ctx, kubeconfig.Default(os.Getenv("KUBECONFIG"), os.Getenv("HOME")), e)
		})
	case name == "kubectl":
		file := r.ownFile("kubeconfig")
		r.onKubeconfig(func(e kubeconfig.Entry, _ func() bool) error { return kubeconfig.Add(ctx, file, e, true) })
		r.after = func() error { return r.execKubectl(ctx, r.own.Home, file, r.operands) }
	}
	return nil
}

func (r *rootCommand) prepareStart(ctx context.Context, f upFlags) error {
	o, err := r.upOptions(ctx, r.own, f)
	if err == nil {
		err = kubeconfig.Check(o.Kubeconfig)
	}
	if err != nil {
		return err
	}
	file := r.ownFile("shares.json")
	shares, err := asroot.LoadShares(file)
	if err != nil {
		return err
	}
	if r.Handover.Config = o.Settings.File; o.Settings.File != nil {
		shares = asroot.SharesOf(*o.Settings.File)
	}
	shares.Mounts = append(slices.DeleteFunc(slices.Clone(shares.Mounts), func(old config.Mount) bool {
		return slices.Contains(o.Settings.Unmounts, old.Node) || slices.Contains(o.Settings.Unmounts, old.Host) ||
			slices.ContainsFunc(o.Settings.Mounts, func(m config.Mount) bool { return m.Node == old.Node })
	}), o.Settings.Mounts...)
	r.Shown = append(r.Shown, shares.Paths()...)
	r.progress.say(fmt.Sprintf("kelp runs no cluster as root, so this one runs as the account %s.", asroot.Name))
	if shares.Logins {
		var notes []string
		if r.Logins, notes, err = images.LoginsFile(ctx, os.Environ()); err != nil {
			return &config.FieldError{Path: "images.hostCredentials", Problem: err.Error()}
		}
		for _, note := range notes {
			r.progress.Note(note)
		}
	}
	r.OnResult = func(result io.Reader, succeeded func() bool) error {
		e, err := kubeconfig.ReadEntry(result)
		if errors.Is(err, io.EOF) && !succeeded() {
			return nil
		} else if errors.Is(err, io.EOF) {
			return shares.Save(file) // A worker has no kubeconfig.
		} else if err != nil {
			return err
		}
		return errors.Join(shares.Save(file), kubeconfig.Add(ctx, o.Kubeconfig, e, !o.KeepContext))
	}
	token, _ := r.cmd.Flags().GetString("token-file")
	bootstrap, _ := r.cmd.Flags().GetString("bootstrap-kubeconfig")
	return r.handFiles(ctx, append(r.operands, token, bootstrap, f.snapshot)...)
}

func (r *rootCommand) prepareDelete(ctx context.Context) {
	if r.Handover.Typed {
		r.Stdin = r.In
	}
	r.onKubeconfig(func(e kubeconfig.Entry, succeeded func() bool) error {
		if !succeeded() {
			return nil
		}
		return errors.Join(os.RemoveAll(filepath.Dir(r.ownFile("shares.json"))),
			kubeconfig.Remove(ctx, kubeconfig.Default(os.Getenv("KUBECONFIG"), os.Getenv("HOME")), e))
	})
}

// ownFile is a file that root keeps about the cluster.
func (r *rootCommand) ownFile(name string) string {
	return filepath.Join(string(r.own.Home), "as-root", r.own.Name, name)
}

func (r *rootCommand) onKubeconfig(use func(e kubeconfig.Entry, succeeded func() bool) error) {
	r.OnResult = func(result io.Reader, succeeded func() bool) error {
		e, err := kubeconfig.ReadEntry(result)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		return use(e, succeeded)
	}
}

// handFiles opens the named files for the account.
func (r *rootCommand) handFiles(ctx context.Context, names ...string) error {
	for _, name := range names {
		if name == "-" {
			r.Stdin = r.In
		} else if name != "" {
			f, err := await(ctx, func() (io.ReadCloser, error) { return r.openArchive(name) })
			if err != nil && len(name) > maxFileName {
				continue // It may be a token in place of its file, which the account refuses unseen.
			} else if err != nil {
				return err
			}
			r.Inputs[name] = f
		}
	}
	return nil
}

var errNoResult = errors.New("the command has failed")

// keepResult writes the result to a file, if the command succeeds.
func (r *rootCommand) keepResult(file string) {
	r.Handover.Output = file
	r.OnResult = func(result io.Reader, succeeded func() bool) error {
		err := atomicfile.Stream(file, 0o600, func(w io.Writer) error {
			_, err := io.Copy(w, result)
			if err == nil && !succeeded() {
				err = errNoResult
			}
			return err
		})
		if errors.Is(err, errNoResult) {
			return nil // The command has said why.
		}
		return err
	}
}
