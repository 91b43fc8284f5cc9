package cli

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"kelp/internal/cluster"
	"kelp/internal/config"
	"kelp/internal/kubeconfig"
	"kelp/internal/state"
	"kelp/internal/systemd"
	"kelp/internal/version"
)

type upFlags struct {
	config, kubeconfig, publishAddress string
	mounts                             []string
	timeout                            time.Duration
	foreground, keepContext            bool
	advertiseAddress                   string
	nodes                              int
	joining                            *cluster.Joining
	bootstrap                          *cluster.Bootstrap
	// snapshot is the file to make the cluster from.
	snapshot string
}

func (a *app) up() *cobra.Command {
	var f upFlags
	cmd := &cobra.Command{
		Use:   "up",
		Short: "Start a cluster, creating it if needed",
		Long: `Start a cluster, creating it if needed, and return once a pod can run in it.
The context kelp-NAME is added to your kubeconfig and made the current one.

A cluster remembers its settings. --config replaces all of them, and each other
flag its own.`,
		Example: `  kelp up
  kelp up --name dev --mount ~/src:/src:ro --config kelp.yaml`,
		Args: cobra.NoArgs,
	}
	a.starts(cmd, &f, func([]string) {})
	return cmd
}

// starts makes cmd start a cluster with all the flags of up, once prepare has
// seen its arguments.
func (a *app) starts(cmd *cobra.Command, f *upFlags, prepare func(args []string)) {
	cmd.RunE = a.onCluster(func(ctx context.Context, c state.Cluster, args []string) error {
		if cmd.Flags().Changed("nodes") && (f.nodes < 1 || f.nodes > config.MaxNodes) {
			return usagef("--nodes: %d is not from 1 to %d", f.nodes, config.MaxNodes)
		}
		prepare(args)
		return a.runUp(ctx, c, *f)
	})
	f.register(cmd)
	cmd.Flags().IntVar(&f.nodes, "nodes", 0, "run this many nodes on this host (default 1)")
}

// register adds the flags that up and join share.
func (f *upFlags) register(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.config, "config", "", "read settings from this YAML `file`; - is standard input")
	flags.StringVar(&f.kubeconfig, "kubeconfig", "", "add the context to this `file` (default $KUBECONFIG or ~/.kube/config)")
	flags.BoolVar(&f.keepContext, "keep-context", false, "leave the kubeconfig's current context as it is")
	flags.StringArrayVar(&f.mounts, "mount", nil, "show a host path in the node, as `HOST[:NODE][:ro]`; may be repeated")
	flags.StringVar(&f.publishAddress, "publish-address", "", "open Services and host ports on this `IP` of the host (default loopback)")
	flags.StringVar(&f.advertiseAddress, "advertise-address", "", "let other hosts' nodes reach this one at this `IP` of the host")
	flags.DurationVar(&f.timeout, "timeout", 5*time.Minute, "give up, and stop the cluster, after this long; 0 waits for ever")
	flags.BoolVar(&f.foreground, "foreground", false, "stay running, and stop the cluster on Ctrl-C or SIGTERM")
}

// title begins a sentence about c.
func title(c state.Cluster) string {
	text := subject(c)
	return strings.ToUpper(text[:1]) + text[1:]
}

// subject names c as the cluster or node that it is now.
func subject(c state.Cluster) string {
	record, _ := c.Load()
	return fmt.Sprintf("%s %q", record.Noun(), c.Name)
}

func (a *app) runUp(ctx context.Context, c state.Cluster, f upFlags) error {
	began := time.Now()
	options, err := a.upOptions(ctx, c, f)
	if err != nil {
		return err
	}
	if f.snapshot != "" {
		if err := cluster.RestoreSnapshot(ctx, c, f.snapshot, options.Settings, a.progress); err != nil {
			return err
		}
	}
	starting := ctx
	if f.timeout > 0 {
		var cancel context.CancelFunc
		starting, cancel = context.WithTimeoutCause(ctx, f.timeout, fmt.Errorf("timed out after %s (--timeout)", f.timeout))
		defer cancel()
	}
	started, err := cluster.Up(starting, c, options, a.progress)
	if err != nil && f.snapshot != "" {
		return fmt.Errorf("%w\nThe snapshot is restored; %s starts the cluster", err, cluster.Command(c, "up"))
	} else if err != nil {
		return err
	}
	up := fmt.Sprintf("%s is up in %.1fs: Kubernetes %s", title(c), time.Since(began).Seconds(), version.Kubernetes)
	switch worker := cluster.CheckAdmin(c) != nil; {
	case started.WasRunning && worker:
		a.progress.say(title(c) + " is already running.")
	case started.WasRunning:
		a.progress.say(fmt.Sprintf("%s is already running; its context is %s.", title(c), c.Context()))
	case worker:
		a.progress.say(fmt.Sprintf("%s, as a worker.\n%s stops it.", up, cluster.Command(c, "down")))
	default:
		a.progress.say(fmt.Sprintf("%s, context %s.\nTry: %s", up, c.Context(), cluster.Command(c, "kubectl get nodes")))
	}
	if started.WasRunning {
		return nil
	}
	if f.foreground {
		if err := systemd.NotifyReady(); err != nil {
			a.progress.Note("cannot tell systemd that the cluster is up: " + err.Error())
		}
		return started.Hold(ctx, a.progress)
	}
	if cluster.HasService(c) {
		a.progress.Note(fmt.Sprintf("the cluster runs outside %s, so nothing restarts it; %s hands it back", cluster.ServiceName(c), cluster.Command(c, "service install")))
	}
	return nil
}

func (a *app) upOptions(ctx context.Context, c state.Cluster, f upFlags) (cluster.UpOptions, error) {
	o := cluster.UpOptions{Foreground: f.foreground, KeepContext: f.keepContext}
	o.Settings.Nodes, o.Settings.Join, o.Settings.Bootstrap = f.nodes, f.joining, f.bootstrap
	if f.timeout < 0 {
		return o, usagef("--timeout: %s is negative", f.timeout)
	}
	home := os.Getenv("HOME")
	// Only a relative path needs it.
	dir, _ := os.Getwd()
	for _, text := range f.mounts {
		m, err := config.ParseMount(text)
		if err == nil {
			m = m.Resolve(dir, home)
			err = m.Check()
		}
		if err != nil {
			return o, usagef("--mount %s: %w", text, err)
		}
		o.Settings.Mounts = append(o.Settings.Mounts, m)
	}
	var err error
	if o.Settings.PublishAddress, err = parseAddress("--publish-address", f.publishAddress); err != nil {
		return o, err
	}
	if o.Settings.AdvertiseAddress, err = parseAddress("--advertise-address", f.advertiseAddress); err != nil {
		return o, err
	}
	if f.config != "" {
		file, err := await(ctx, func() (config.Config, error) {
			if f.config == "-" {
				return config.Read(a.In, "standard input", dir, home)
			}
			return config.Load(f.config, home)
		})
		if err != nil {
			return o, err
		}
		o.Settings.File = &file
	}
	o.Kubeconfig, err = filepath.Abs(cmp.Or(f.kubeconfig, kubeconfig.Default(os.Getenv("KUBECONFIG"), cmp.Or(home, string(c.Home)))))
	return o, err
}

func parseAddress(flag, text string) (netip.Addr, error) {
	address, err := netip.ParseAddr(text)
	if err != nil && text != "" {
		return address, usagef("%s: %q is not an IP address", flag, text)
	}
	return address, nil
}
