package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"kelp/internal/contract/config"
	"kelp/internal/host/asroot"
	"kelp/internal/host/cluster"
	"kelp/internal/host/kubeconfig"
	"kelp/internal/host/state"
	"kelp/internal/host/systemd"
	"kelp/internal/sys/version"
)

type upFlags struct {
	config, kubeconfig, publishAddress string
	mounts, unmounts                   []string
	timeout                            time.Duration
	foreground, keepContext            bool
	advertiseAddress                   string
	nodes                              int
	// registry is nil unless the flag is given.
	registry  *bool
	joining   *cluster.Joining
	bootstrap *cluster.Bootstrap
	// snapshot is the file to make the cluster or the node from.
	snapshot        string
	restore         cluster.RestoreOptions
	upgradeSnapshot bool
}

func (a *app) up() *cobra.Command {
	var f upFlags
	cmd := &cobra.Command{
		Use:   "up",
		Short: "Start a cluster, creating it if needed",
		Long: `Start a cluster, creating it if needed, and return once a pod can run in it.
The context kelp-NAME is added to your kubeconfig and made the current one.

A cluster remembers its settings. --config replaces all of them, --mount adds to
the mounts, and each other flag replaces its own.

On a running cluster, changes to published ports, to what pods may reach, and to
registries, the proxy, logins, manifests and scheduled snapshots are applied with no
pod restarted. Any other change is named, and needs kelp down first.`,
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
		if !a.named && f.snapshot == "" && (f.advertiseAddress != "" || f.nodes > 0) {
			c = cluster.DefaultToStart(c)
		}
		return a.runUp(ctx, c, *f)
	})
	a.register(cmd, f)
	cmd.Flags().IntVar(&f.nodes, "nodes", 0, "run this many nodes on this host (default 1)")
	registryFlag(cmd, f)
}

func registryFlag(cmd *cobra.Command, f *upFlags) {
	cmd.Flags().BoolFunc("registry", "run an image registry at localhost for this cluster; --registry=false ends it", func(text string) error {
		on, err := strconv.ParseBool(text)
		f.registry = &on
		return err
	})
}

// register adds the flags that up and join share.
func (a *app) register(cmd *cobra.Command, f *upFlags) {
	a.starting[cmd] = f
	flags := cmd.Flags()
	flags.StringVar(&f.config, "config", "", "read settings from this YAML `file`, kelp's or kind's; - is standard input")
	flags.StringVar(&f.kubeconfig, "kubeconfig", "", "add the context to this `file` (default $KUBECONFIG or ~/.kube/config)")
	flags.BoolVar(&f.keepContext, "keep-context", false, "leave the kubeconfig's current context as it is")
	flags.StringArrayVar(&f.mounts, "mount", nil, "show a host path in the node, as `HOST[:NODE][:ro]`; may be repeated")
	flags.StringArrayVar(&f.unmounts, "unmount", nil, "remove the mount at this `path` in the node, or of this path on the host; may be repeated")
	flags.StringVar(&f.publishAddress, "publish-address", "", "open Services and host ports on this `IP` of the host (default loopback)")
	flags.StringVar(&f.advertiseAddress, "advertise-address", "", "let other hosts' nodes reach this one at this `IP` of the host")
	flags.DurationVar(&f.timeout, "timeout", 5*time.Minute, "give up, and stop the cluster, after this long; 0 waits for ever")
	flags.BoolVar(&f.upgradeSnapshot, "upgrade-snapshot", true, "save a snapshot before a start with a newer Kubernetes")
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
		file, err := a.open(f.snapshot, syscall.O_NONBLOCK) // A FIFO would block.
		if err != nil {
			return err
		}
		f.restore.Join = f.joining
		restored, err := cluster.RestoreSnapshot(ctx, c, file, options.Settings, f.restore, a.progress)
		if err != nil {
			return err
		}
		defer restored.Close()
		options.Settings = restored.Settings
	} else if err := cluster.PrepareUpgrade(ctx, c, options, a.progress); err != nil {
		return err
	}
	starting := ctx
	if f.timeout > 0 {
		var cancel context.CancelFunc
		starting, cancel = context.WithTimeoutCause(ctx, f.timeout, fmt.Errorf("timed out after %s (--timeout)", f.timeout))
		defer cancel()
	}
	started, err := cluster.Up(starting, c, options, a.progress)
	if err != nil && f.snapshot != "" && f.joining != nil {
		return fmt.Errorf("%w\nThe node's files are restored; run kelp join again without --snapshot", err)
	} else if err != nil && f.snapshot != "" {
		return fmt.Errorf("%w\nThe snapshot is restored; %s starts the cluster", err, cluster.Command(c, "up"))
	} else if err != nil {
		return err
	}
	if err := a.sendKubeconfig(c); err != nil {
		return err
	}
	if len(started.Applied) > 0 {
		a.progress.say(cluster.AppliedMessage(started.Applied))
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
	if started.Registry.Enabled {
		a.progress.say("Its registry is " + started.Registry.Host() + ".")
	}
	if started.WasRunning {
		return nil
	}
	if f.foreground {
		if err := systemd.NotifyReady(); err != nil {
			a.progress.Note("cannot tell systemd that the cluster is up: " + err.Error())
		}
		cutShort, stop := a.onSecondInterrupt(ctx)
		defer stop()
		return started.Hold(ctx, cutShort, a.progress)
	}
	if cluster.HasService(c) {
		a.progress.Note(fmt.Sprintf("the cluster runs outside %s, so nothing restarts it; %s hands it back", cluster.ServiceName(c), cluster.Command(c, "service install")))
	}
	return nil
}

func (a *app) upOptions(ctx context.Context, c state.Cluster, f upFlags) (cluster.UpOptions, error) {
	o := cluster.UpOptions{Join: f.joining, Bootstrap: f.bootstrap, Foreground: f.foreground, KeepContext: f.keepContext, NoUpgradeSnapshot: !f.upgradeSnapshot}
	o.Settings.Nodes, o.Settings.Registry = f.nodes, f.registry
	if f.timeout < 0 {
		return o, usagef("--timeout: %s is negative", f.timeout)
	}
	home := os.Getenv("HOME")
	// Only a relative path needs it.
	dir, _ := os.Getwd()
	if a.forRoot != nil {
		// Root has read the config, and keeps its own kubeconfig.
		dir, home, o.Settings.File = a.forRoot.Dir, a.forRoot.Home, a.forRoot.Config
		f.config, f.kubeconfig = "", filepath.Join(asroot.Home, ".kube", "config")
	}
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
	for _, path := range f.unmounts {
		if path == "" {
			return o, usagef("--unmount: want the path of a mount")
		}
		o.Settings.Unmounts = append(o.Settings.Unmounts, config.Mount{Host: path}.Resolve(dir, home).Host)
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
		if err := a.acceptKind(&file); err != nil {
			return o, err
		}
		o.Settings.File = &file
	}
	o.Kubeconfig, err = filepath.Abs(cmp.Or(f.kubeconfig, kubeconfig.Default(os.Getenv("KUBECONFIG"), cmp.Or(home, string(c.Home)))))
	return o, err
}

// acceptKind names what a file of kind's loses, and makes the mounts' missing folders as kind does.
func (a *app) acceptKind(file *config.Config) error {
	notes, ok := file.FromKind()
	for _, note := range notes {
		a.progress.Note(note)
	}
	for _, m := range file.Mounts {
		if _, err := os.Lstat(m.Host); ok && errors.Is(err, fs.ErrNotExist) {
			if err := os.MkdirAll(m.Host, 0o755); err != nil {
				return fmt.Errorf("extraMounts: %w", err)
			}
		}
	}
	return nil
}

func parseAddress(flag, text string) (netip.Addr, error) {
	address, err := netip.ParseAddr(text)
	if err != nil && text != "" {
		return address, usagef("%s: %q is not an IP address", flag, text)
	}
	return address, nil
}
