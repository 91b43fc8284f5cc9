// Package buildclient is the host's side of kelp build. It gives the builder the context
// and the secrets, shows its progress, and takes the image elsewhere if it is asked to.
// The builder is in the node, so nothing that it sends is trusted.
package buildclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"os/signal"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/session/secrets/secretsprovider"
	"github.com/moby/buildkit/solver/errdefs"
	"github.com/moby/buildkit/util/grpcerrors"
	"github.com/moby/buildkit/util/progress/progressui"
	"github.com/sirupsen/logrus"
	"golang.org/x/sync/errgroup"

	"kelp/internal/contract/build"
	"kelp/internal/contract/imagereport"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/untrusted"
)

// Main carries out one request, in a process that kelp build has started, and returns its exit code.
func Main(ctx context.Context) int {
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	logrus.SetOutput(io.Discard)
	request, err := build.RequestFormat.Read(os.NewFile(build.FDRequest, "request"))
	if err == nil {
		err = run(ctx, request)
	}
	if err == nil {
		return 0
	} else if ctx.Err() == nil {
		fmt.Fprint(os.Stderr, explain(err, request))
	}
	return 1
}

// explain shows the lines of the Dockerfile that an error is about, as Docker does.
func explain(err error, r build.Request) string {
	var text strings.Builder
	var place, hint string
	for _, source := range errdefs.Sources(err) {
		if source.Info == nil || len(source.Ranges) == 0 || source.Ranges[0].GetStart() == nil || place != "" {
			continue
		}
		source.Info.Filename = dockerfileName(r)
		_ = source.Print(&text) // A Builder takes all.
		place = fmt.Sprintf("%s:%d: ", source.Info.Filename, source.Ranges[0].Start.Line)
	}
	if _, fromBuilder := grpcerrors.AsGRPCStatus(err); fromBuilder && place == "" && strings.Contains(strings.ToLower(err.Error()), "dockerfile") {
		place = dockerfileName(r) + ": "
	}
	// BuildKit gives only the kernel's error for this.
	if strings.HasSuffix(err.Error(), syscall.EPERM.Error()) && strings.Contains(strings.ToUpper(text.String()), ">>> ADD ") {
		hint = "; only the host's root can unpack a device, so leave those out of the archive, as with tar --exclude './dev/*'"
	}
	return untrusted.Text(fmt.Sprintf("%skelp: %s%s%s\n", &text, place, strings.TrimPrefix(err.Error(), "failed to solve: "), hint))
}

func run(ctx context.Context, r build.Request) (err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer func() {
		err = cmp.Or(context.Cause(ctx), err)
		cancel(nil)
	}()
	options, cleanUp, err := solveOptions(r, func(err error) { cancel(fmt.Errorf("read the context %s: %w", r.Context, err)) })
	defer cleanUp()
	if err != nil {
		return err
	}
	if r.Output == "" && !r.Push {
		return solve(ctx, options, r.Progress, nil)
	}
	archive := r.Output
	if archive == "" {
		// As Podman does, since /tmp is often in memory.
		dir, err := os.MkdirTemp(cmp.Or(os.Getenv("TMPDIR"), "/var/tmp"), "kelp-push-")
		if err != nil {
			return fmt.Errorf("%w; set TMPDIR to a folder with room for the image", err)
		}
		defer func() { _ = os.RemoveAll(dir) }() // The push has gone as it has.
		archive = dir + "/image.tar"
	} else if info, err := os.Lstat(archive); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("--output: %s exists and is not a regular file", archive)
	}
	if err := atomicfile.Stream(archive, 0o600, func(w io.Writer) error { return solve(ctx, options, r.Progress, w) }); err != nil || !r.Push {
		return err
	}
	return push(ctx, archive, r)
}

func solveOptions(r build.Request, fail func(error)) (o client.SolveOpt, cleanUp func(), err error) {
	o = client.SolveOpt{
		Frontend: "dockerfile.v0", FrontendAttrs: map[string]string{"target": r.Target},
		Exports: []client.ExportEntry{{Type: client.ExporterImage, Attrs: map[string]string{"name": strings.Join(r.Tags, ",")}}},
	}
	if cleanUp, err = addFiles(&o, r, fail); err != nil {
		return o, cleanUp, err
	}
	for name, value := range r.Args {
		o.FrontendAttrs["build-arg:"+name] = value
	}
	for name, value := range r.Labels {
		o.FrontendAttrs["label:"+name] = value
	}
	if r.NoCache {
		o.FrontendAttrs["no-cache"] = ""
	}
	var sources []secretsprovider.Source
	for _, s := range r.Secrets {
		if _, set := os.LookupEnv(s.Env); s.Env != "" && !set {
			return o, cleanUp, fmt.Errorf("--secret: the variable of %s is not set", s.ID)
		}
		sources = append(sources, secretsprovider.Source{ID: s.ID, FilePath: s.File, Env: s.Env})
	}
	secrets, err := secretsprovider.NewStore(sources)
	if err != nil {
		return o, cleanUp, fmt.Errorf("--secret: %w", err)
	}
	o.Session = []session.Attachable{secretsprovider.NewSecretProvider(secrets)}
	return o, cleanUp, nil
}

// solve runs the build, and writes its image to archive too if that is set.
func solve(ctx context.Context, o client.SolveOpt, mode string, archive io.Writer) error {
	conn, err := net.FileConn(os.NewFile(build.FDBuilder, "builder"))
	if err != nil {
		return err
	}
	var dialled atomic.Bool
	builder, err := client.New(ctx, "unix:///builder", client.WithContextDialer(func(context.Context, string) (net.Conn, error) {
		if dialled.Swap(true) {
			return nil, errors.New("the connection to the builder has ended")
		}
		return conn, nil
	}))
	if err != nil {
		return err
	}
	defer builder.Close()
	if archive != nil {
		o.Exports = append(o.Exports, client.ExportEntry{Type: client.ExporterOCI, Attrs: maps.Clone(o.Exports[0].Attrs), Output: func(map[string]string) (io.WriteCloser, error) {
			return unclosed{archive}, nil
		}})
	}
	display, err := progressui.NewDisplay(os.Stderr, progressui.DisplayMode(mode))
	if err != nil {
		return fmt.Errorf("--progress: %w", err)
	}
	var solved *client.SolveResponse
	var warnings []client.VertexWarning
	var both errgroup.Group
	statuses := make(chan *client.SolveStatus)
	both.Go(func() (err error) {
		solved, err = builder.Solve(ctx, nil, o, statuses)
		return err
	})
	both.Go(func() (err error) {
		warnings, err = display.UpdateFrom(context.WithoutCancel(ctx), cleaned(statuses))
		return err
	})
	if err := both.Wait(); err != nil {
		return err
	}
	report, err := imagereport.LoadFormat.Read(strings.NewReader(solved.ExporterResponse[build.ReportKey]))
	if err != nil {
		return errors.New("the image is not for this machine's platform, so no pod could run it")
	}
	notes := report.Notes()
	for _, warning := range warnings {
		notes = append(notes, string(warning.Short))
	}
	for _, note := range notes {
		fmt.Fprintf(os.Stderr, "Note: %s\n", note)
	}
	_, err = fmt.Println(strings.Join(report.Images(), "\n"))
	return err
}

type unclosed struct{ io.Writer }

func (unclosed) Close() error { return nil }
