package cli

import (
	"cmp"
	"context"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/distribution/reference"
	"github.com/spf13/cobra"

	"kelp/internal/contract/build"
	"kelp/internal/host/cluster"
	"kelp/internal/host/state"
)

type buildFlags struct {
	build.Request
	args, labels, secrets []string
}

func (a *app) build() *cobra.Command {
	var f buildFlags
	cmd := &cobra.Command{
		Use:   "build [-t NAME] [-f FILE] CONTEXT",
		Short: "Build an image from a Dockerfile, for pods on every node",
		Long: `Build an image with BuildKit, which runs in the node while it is needed, and print
its names. Pods on every node can use the image at once, as if it were loaded.

CONTEXT is a folder. The node gets the files in it that the build uses, and never
those that .dockerignore names. FROM takes loaded and built images, and pulls others
through the cluster's mirrors, proxy and logins. A push runs on the host, with your
Docker or Podman logins.`,
		Example: `  kelp build -t app:1 .
  kelp build -t app:1 --target test --secret id=npmrc,src=$HOME/.npmrc .
  kelp build -t registry.example/app:1 --push .`,
		Args: cobra.ExactArgs(1),
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, args []string) error {
			f.Context = args[0]
			request, err := f.request()
			if err != nil {
				return err
			}
			// Root trusts nothing in the account's folder, and connects through a command of the account's.
			if !a.isRoot {
				if err := cluster.CheckRunning(ctx, c); err != nil {
					return err
				} else if record, _ := c.Load(); record != nil {
					request.Images = record.Config.Images
				}
			}
			return a.runBuild(ctx, c, request)
		}),
	}
	flags := cmd.Flags()
	flags.StringArrayVarP(&f.Tags, "tag", "t", nil, "give the image this `name`; may be repeated (default localhost/ and the folder's name)")
	flags.StringVarP(&f.Dockerfile, "file", "f", "", "read this `Dockerfile`; - is standard input (default CONTEXT/Dockerfile)")
	flags.StringArrayVar(&f.args, "build-arg", nil, "set an ARG, as `NAME[=VALUE]`; with no value, from your environment; may be repeated")
	flags.StringArrayVar(&f.labels, "label", nil, "add a label to the image, as `NAME=VALUE`; may be repeated")
	flags.StringVar(&f.Target, "target", "", "build up to this `stage`")
	flags.StringArrayVar(&f.secrets, "secret", nil, "let steps mount a secret, as `id=ID,src=FILE` or id=ID,env=NAME; may be repeated")
	flags.BoolVar(&f.NoCache, "no-cache", false, "run every step again")
	flags.BoolVar(&f.Push, "push", false, "also push the image under each of its names")
	flags.StringVarP(&f.Output, "output", "o", "", "also write the image to this `file`, as an OCI archive")
	flags.StringVar(&f.Progress, "progress", "auto", "show progress in this `mode`: auto, plain, tty or quiet")
	return cmd
}

func (f buildFlags) request() (build.Request, error) {
	r := f.Request
	if !slices.Contains([]string{"auto", "plain", "tty", "quiet"}, r.Progress) {
		return r, usagef("--progress: %q is not one of auto, plain, tty and quiet", r.Progress)
	} else if r.Push && len(r.Tags) == 0 {
		return r, usagef("--push needs a name; give -t REGISTRY/NAME:TAG")
	} else if r.Output == "-" || strings.HasPrefix(r.Output, "type=") {
		return r, usagef("--output takes the name of a file; for other kinds of output, use buildx with kelp builder address")
	}
	if len(r.Tags) == 0 {
		r.Tags = []string{defaultTag(r.Context)}
	}
	for i, tag := range r.Tags {
		ref, err := reference.ParseDockerRef(tag)
		if _, isTag := ref.(reference.Tagged); err != nil || !isTag {
			return r, usagef("--tag: %q is no NAME:TAG: %w", tag, cmp.Or(err, errors.New("it has a digest")))
		}
		r.Tags[i] = ref.String()
	}
	r.Args, r.Labels = map[string]string{}, map[string]string{}
	for _, arg := range f.args {
		name, value, given := strings.Cut(arg, "=")
		if name == "" {
			return r, usagef("--build-arg: want NAME or NAME=VALUE")
		} else if !given {
			value, given = os.LookupEnv(name)
		}
		if given {
			r.Args[name] = value
		}
	}
	for _, label := range f.labels {
		name, value, _ := strings.Cut(label, "=")
		r.Labels[name] = value
	}
	for _, text := range f.secrets {
		secret, err := parseSecret(text)
		if err != nil {
			return r, usagef("--secret: %w", err)
		}
		r.Secrets = append(r.Secrets, secret)
	}
	return r, nil
}

func defaultTag(context string) string {
	dir, _ := filepath.Abs(context)
	name := "localhost/" + strings.ToLower(filepath.Base(dir))
	if ref, err := reference.ParseNamed(name); err != nil || !reference.IsNameOnly(ref) {
		return "localhost/build"
	}
	return name
}

// parseSecret reads Docker's form. An error quotes no value, which may be the secret itself.
func parseSecret(text string) (s build.Secret, _ error) {
	fields, err := csv.NewReader(strings.NewReader(text)).Read()
	fromEnv := false
	for _, field := range fields {
		switch key, value, _ := strings.Cut(field, "="); {
		case key == "id":
			s.ID = value
		case key == "src" || key == "source":
			s.File = value
		case key == "env":
			s.Env = value
		case key == "type" && (value == "file" || value == "env"):
			fromEnv = value == "env"
		default:
			err = errors.ErrUnsupported
		}
	}
	if err != nil || s.ID == "" {
		return s, errors.New("want id=ID,src=FILE or id=ID,env=NAME")
	} else if fromEnv {
		s.Env, s.File = cmp.Or(s.Env, s.File, s.ID), ""
	}
	return s, nil
}

// runBuild runs the client, which links BuildKit, and connects it to the builder.
func (a *app) runBuild(ctx context.Context, c state.Cluster, request build.Request) error {
	program, held, err := cluster.BuildClient(ctx, c.Home, a.progress)
	if err != nil {
		return err
	}
	defer held.Close()
	ends, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC|syscall.SOCK_NONBLOCK, 0)
	if err != nil {
		return err
	}
	ours, theirs := os.NewFile(uintptr(ends[0]), "client"), os.NewFile(uintptr(ends[1]), "builder")
	defer ours.Close()
	defer theirs.Close()
	input, requests, err := os.Pipe()
	if err != nil {
		return err
	}
	defer input.Close()
	defer requests.Close()

	client := exec.CommandContext(ctx, program, build.ClientCommand)
	client.Stdin, client.Stdout, client.Stderr, client.ExtraFiles = a.In, a.Out, a.Err, []*os.File{input, theirs}
	client.Cancel, client.WaitDelay = func() error { return client.Process.Signal(syscall.SIGTERM) }, 15*time.Second
	if err := client.Start(); err != nil {
		return err
	}
	_, _ = input.Close(), theirs.Close()
	_ = build.RequestFormat.Write(requests, request) // If this fails, the client has said why.

	// The connection outlasts an interrupt, so that the client can cancel its build.
	connected, disconnect := context.WithCancel(context.WithoutCancel(ctx))
	lost := make(chan error, 1)
	go func() {
		defer ours.Close()
		err := a.connectBuilder(connected, c, ours)
		// A client that has ended is no fault of the connection.
		if connected.Err() != nil || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) {
			err = nil
		}
		lost <- err
	}()
	err = client.Wait()
	disconnect()
	if cause := cmp.Or(context.Cause(ctx), <-lost); err == nil {
		return nil
	} else if cause != nil {
		return cause
	} else if client.ProcessState.ExitCode() == 1 {
		return exitCode(1) // It has said why.
	}
	return fmt.Errorf("the build's client ended: %w", err)
}

func (a *app) connectBuilder(ctx context.Context, c state.Cluster, client *os.File) error {
	if !a.isRoot {
		return cluster.ConnectBuilder(ctx, c, client, client)
	}
	cmd := a.again(ctx, "builder", "connect")
	// Since these are no files, it gets pipes.
	cmd.Stdin, cmd.Stdout, cmd.Stderr = struct{ io.Reader }{client}, struct{ io.Writer }{client}, a.Err
	cmd.SysProcAttr, cmd.WaitDelay = &syscall.SysProcAttr{Setpgid: true}, 100*time.Millisecond
	if cmd.Run() != nil {
		return exitCode(1) // It has said why.
	}
	return nil
}

func (a *app) builder() *cobra.Command {
	cmd := &cobra.Command{Use: "builder", Short: "Let buildx and buildctl use the cluster's builder"}
	cmd.AddCommand(&cobra.Command{
		Use:   "address",
		Short: "Print the address of the builder's socket",
		Long: `Print the address of a socket with BuildKit's API. Only you can open it. The
builder starts when a client connects, and the address stays the same for as long
as the cluster exists.`,
		Example: `  docker buildx create --name kelp --driver remote "$(kelp builder address)"
  buildctl --addr "$(kelp builder address)" debug workers`,
		Args: cobra.NoArgs,
		RunE: a.onCluster(func(_ context.Context, c state.Cluster, _ []string) error {
			if a.forRoot != nil {
				return errors.New("the socket is in the folder of the cluster's account, which root must not trust; use kelp build")
			}
			address, err := cluster.BuilderAddress(c)
			if err == nil {
				printf(a.Out, "%s\n", address)
			}
			return err
		}),
	}, &cobra.Command{
		Use:    "connect",
		Short:  "Join standard input and output to the builder",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
			return cluster.ConnectBuilder(ctx, c, a.In, a.Out)
		}),
	})
	return cmd
}
