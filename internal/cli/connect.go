package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	contract "kelp/internal/contract/connect"
	"kelp/internal/host/cluster"
	"kelp/internal/host/connect"
	"kelp/internal/host/state"
	"kelp/internal/sys/wire"
)

// connectedVariable tells a program of kelp connect its cluster and namespace.
const connectedVariable = "KELP_CONNECTED"

func (a *app) connect() *cobra.Command {
	var publish portList
	o := connect.Options{Localhost: true, Warnings: os.Stderr}
	cmd := &cobra.Command{
		Use:   "connect [flags] [-- COMMAND...]",
		Short: "Run a command, or your shell, on the cluster's network",
		Long: `Run a program of this host, or your shell, on the cluster's network. It keeps
your files, user, terminal and environment. It has the cluster's DNS, and reaches
pods, Services and LoadBalancers as a pod does. Its exit code is kelp's.`,
		Example: `  kelp connect -- curl http://web.default
  kelp connect --namespace shop -- psql -h db
  kelp connect --serve web -- go run ./cmd/web`,
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, args []string) error {
			o.Publish = publish
			return a.runConnected(ctx, c, o, args)
		}),
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	addIdentityFlags(cmd, &o.Request)
	flags.StringVar(&o.Request.Serve, "serve", "", "be the only endpoint of this `service` for as long as the command runs")
	flags.VarP(&publish, "publish", "p", "open this TCP port of the command on the host's localhost, as for a debugger; may be repeated")
	return cmd
}

// addIdentityFlags adds the flags that say which pod a program passes for.
func addIdentityFlags(cmd *cobra.Command, r *contract.Request) {
	cmd.Flags().StringVarP(&r.Namespace, "namespace", "n", "default", "look up short names in this `namespace`, and follow its network policies")
	cmd.Flags().StringToStringVarP(&r.Labels, "labels", "l", nil, "have these labels for network policies, as `KEY=VALUE,...`")
}

func (a *app) runConnected(ctx context.Context, c state.Cluster, o connect.Options, args []string) error {
	isShell := len(args) == 0
	if isShell {
		args = []string{cmp.Or(os.Getenv("SHELL"), "/bin/sh")}
	}
	path, err := exec.LookPath(args[0])
	if errors.Is(err, exec.ErrDot) {
		path = "./" + path
	} else if err != nil {
		// The codes are a shell's.
		printf(a.Err, "kelp: %v\n", err)
		if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
			return exitCode(127)
		}
		return exitCode(126)
	}
	network, err := a.openNetwork(ctx, c, o)
	if err != nil {
		return err
	}
	if o.Request.Serve != "" {
		a.progress.say(fmt.Sprintf("Serving %s: the cluster calls this program at %s.", o.Request.Serve, strings.Trim(fmt.Sprint(network.Ports), "[]")))
	}
	if _, typed := terminal(a.In); isShell && typed {
		a.progress.say(fmt.Sprintf("This shell is on the network of the cluster %q, in the namespace %s, until you exit it.", c.Name, o.Request.Namespace))
	}
	signal.Reset() // The program ignores what kelp was told to ignore.
	return network.Exec(path, args[1:], append(os.Environ(), connectedVariable+"="+c.Name+"/"+o.Request.Namespace))
}

func (a *app) openNetwork(ctx context.Context, c state.Cluster, o connect.Options) (_ *connect.Network, err error) {
	if o.Request.Namespace == "" {
		return nil, usagef("--namespace needs a name")
	}
	o.AsRoot, o.Dial = a.isRoot, func(ctx context.Context) (io.ReadWriteCloser, int, error) {
		if a.isRoot {
			return a.dialAsAccount(ctx)
		}
		return cluster.DialNetwork(ctx, c)
	}
	if !a.isRoot {
		// Nothing is unpacked for a cluster that is not there.
		if err := cluster.CheckRunning(ctx, c); err != nil {
			return nil, err
		}
	}
	if o.Busybox, err = cluster.Program(ctx, c.Home, "busybox", a.progress); err != nil {
		return nil, err
	}
	return connect.Open(ctx, o)
}

// refuseWhileConnected stops the commands that need the host's own namespaces and the user's subordinate IDs.
func refuseWhileConnected(cmd *cobra.Command) {
	needHost := []string{"kelp up", "kelp join", "kelp delete", "kelp doctor", "kelp snapshot restore", "kelp connect", "kelp proxy"}
	if os.Getenv(connectedVariable) != "" && slices.Contains(needHost, cmd.CommandPath()) {
		cmd.RunE = func(*cobra.Command, []string) error {
			return fmt.Errorf("%s cannot run under kelp connect; run it from another shell", cmd.CommandPath())
		}
	}
}

// attachCommand is how root reaches the node's network through the cluster's account. Its
// output is a PID in the node's network namespace, and then the node's side of contract.Call.
const attachCommand = "attach-network"

var nodePIDFormat = wire.Format[int]{MaxBytes: 16}

func (a *app) attach() *cobra.Command {
	return &cobra.Command{
		Use: attachCommand, Hidden: true, Args: cobra.NoArgs,
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
			node, nodePID, err := cluster.DialNetwork(ctx, c)
			if err != nil {
				return err
			}
			defer node.Close()
			if err := nodePIDFormat.Write(a.Out, nodePID); err != nil {
				return err
			}
			go func() {
				_, _ = io.Copy(node, a.In)
				node.Close()
			}()
			_, _ = io.Copy(a.Out, node) // Root reports a reply that is cut short.
			return nil
		}),
	}
}

// child is the standard streams of a command, as a connection.
type child struct {
	io.Reader
	io.WriteCloser
	cmd *exec.Cmd
}

// Close waits for the command, which must not become a child of the program.
func (c child) Close() error { return errors.Join(c.WriteCloser.Close(), c.cmd.Wait()) }

func (a *app) dialAsAccount(ctx context.Context) (_ io.ReadWriteCloser, nodePID int, err error) {
	c := child{cmd: a.again(ctx, attachCommand)}
	c.cmd.Stderr = a.Err
	if c.WriteCloser, err = c.cmd.StdinPipe(); err != nil {
		return nil, 0, err
	} else if c.Reader, err = c.cmd.StdoutPipe(); err != nil {
		return nil, 0, err
	} else if err := c.cmd.Start(); err != nil {
		return nil, 0, err
	} else if nodePID, err = nodePIDFormat.Read(c); err != nil {
		c.Close()
		return nil, 0, exitCode(1) // It has said why.
	}
	return c, nodePID, nil
}
