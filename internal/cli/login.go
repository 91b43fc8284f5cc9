package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"kelp/internal/contract/login"
	"kelp/internal/host/cluster"
	"kelp/internal/host/join"
	"kelp/internal/host/state"
)

func (a *app) login() *cobra.Command {
	cmd := &cobra.Command{Use: "login", Short: "Let other people use a cluster"}
	cmd.AddCommand(a.loginCreate(), a.loginList(), a.loginRevoke())
	return cmd
}

func (a *app) loginCreate() *cobra.Command {
	var o cluster.LoginOptions
	var everywhere bool
	cmd := &cobra.Command{
		Use:   "create NAME",
		Short: "Print a kubeconfig for another person",
		Long: `Print a kubeconfig for another person. It works from any account on this host, and
from other hosts if the cluster has an advertised address. It has only the rights
that you give it, with --role or with RBAC bindings of your own.

If the output is a file, kelp makes it readable only by you.`,
		Example: "  kelp login create bob --role edit --namespace bobs > bob.kubeconfig",
		Args:    cobra.ExactArgs(1),
	}
	cmd.Flags().DurationVar(&o.Life, "ttl", 30*24*time.Hour, "how long the login works")
	cmd.Flags().StringVar(&o.Role, "role", "", "give this ClusterRole, such as view, edit or admin")
	cmd.Flags().StringSliceVarP(&o.Namespaces, "namespace", "n", nil, "give the role in this `namespace`, which is made if it is missing; may be repeated")
	cmd.Flags().BoolVarP(&everywhere, "all-namespaces", "A", false, "give the role in the whole cluster")
	cmd.Flags().StringSliceVar(&o.Groups, "group", nil, "put the login in the group "+login.GroupPrefix+"`NAME`; may be repeated")
	cmd.RunE = a.onCluster(func(ctx context.Context, c state.Cluster, args []string) error {
		o.Name = args[0]
		if err := checkLogin(o, everywhere); err != nil {
			return err
		} else if err := keepPrivate(a.Out); err != nil {
			return err
		}
		made, server, err := cluster.CreateLogin(ctx, a.administered(c), o, func(kubeconfig []byte) error {
			_, err := a.Out.Write(kubeconfig)
			return err
		})
		if err == nil {
			a.describeLogin(made, server)
		}
		return err
	})
	return cmd
}

const maxLoginList = 64

var namespaceShape = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)

func checkLogin(o cluster.LoginOptions, everywhere bool) error {
	switch err := login.CheckName(o.Name); {
	case err != nil:
		return usageError{err}
	case o.Life < time.Second || o.Life > maxTokenLife:
		return usagef("--ttl: %s is not from a second to a year", o.Life)
	case len(o.Groups) > maxLoginList || len(o.Namespaces) > maxLoginList:
		return usagef("--group and --namespace take up to %d names each", maxLoginList)
	case o.Role != "" && everywhere == (len(o.Namespaces) > 0):
		return usagef("--role needs either --namespace or --all-namespaces")
	case o.Role == "" && (everywhere || len(o.Namespaces) > 0):
		return usagef("--namespace and --all-namespaces need a --role, such as view, edit or admin")
	case o.Role == "." || o.Role == ".." || strings.ContainsAny(o.Role, "/%"):
		return usagef("--role: %.80q is not the name of a ClusterRole", o.Role)
	}
	for _, group := range o.Groups {
		if err := login.CheckName(group); err != nil {
			return usagef("--group: %w", err)
		}
	}
	for i, name := range o.Namespaces {
		if !namespaceShape.MatchString(name) {
			return usagef("--namespace: %.80q is not the name of a namespace", name)
		} else if slices.Contains(o.Namespaces[:i], name) {
			return usagef("--namespace: %s is given twice", name)
		}
	}
	return nil
}

// keepPrivate closes the file behind out, if there is one, to other users. The shell has made it by its umask.
func keepPrivate(out io.Writer) error {
	f, ok := out.(*os.File)
	if !ok {
		return nil
	}
	info, err := f.Stat()
	if err == nil && info.Mode().IsRegular() && info.Mode().Perm()&0o077 != 0 {
		err = f.Chmod(info.Mode().Perm() & 0o700)
	}
	if err != nil {
		return fmt.Errorf("others could read the output's file (%w); write to a file of your own", err)
	}
	return nil
}

func (a *app) describeLogin(l join.NewLogin, server netip.AddrPort) {
	where := "at " + server.String()
	if server.Addr().IsLoopback() {
		where = "from any account on this host"
	}
	a.progress.say(fmt.Sprintf("Login %s works until %s, %s. RBAC knows it as the user %s.", l.Name, localTime(l.Expires), where, l.User))
	if l.Role == "" {
		a.progress.say(fmt.Sprintf("It has no role. To give it one: kubectl create rolebinding %s --clusterrole view --user %[1]s", l.User))
	}
	for _, name := range l.Made {
		a.progress.say(fmt.Sprintf("The namespace %s is new, and refuses privileged pods.", name))
	}
	const risk = "whoever may create a privileged pod controls the cluster and your mounts"
	if l.Role == "" || l.Role == "view" {
		return
	} else if len(l.Namespaces) == 0 {
		a.progress.Note("the role holds in kube-system too, and " + risk)
	} else if len(l.Unguarded) > 0 {
		a.progress.Note(fmt.Sprintf("%s; to forbid such pods, run kubectl label --overwrite namespace %s %s=baseline", risk, strings.Join(l.Unguarded, " "), join.PodSecurityLabel))
	}
}

func (a *app) loginList() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Aliases: []string{"ls"}, Short: "List the valid logins", Args: cobra.NoArgs}
	format := addFormat(cmd)
	cmd.RunE = a.onCluster(func(ctx context.Context, c state.Cluster, _ []string) error {
		logins, err := cluster.Logins(ctx, a.administered(c))
		if err != nil {
			return err
		}
		return format.print(a.Out, logins, func(w io.Writer) {
			printf(w, "NAME\tUSER\tROLE\tNAMESPACES\tEXPIRES\n")
			for _, l := range logins {
				none := "all"
				if l.Role == "" {
					none = "-"
				}
				printf(w, "%s\t%s\t%s\t%s\t%s\n", l.Name, l.User, cmp.Or(l.Role, "-"), cmp.Or(strings.Join(l.Namespaces, ","), none), localTime(l.Expires))
			}
		})
	})
	return cmd
}

func (a *app) loginRevoke() *cobra.Command {
	return &cobra.Command{
		Use:   "revoke NAME",
		Short: "Revoke a login before it expires",
		Long:  "Revoke a login before it expires, and end its open sessions. The objects that it created stay.",
		Args:  cobra.ExactArgs(1),
		RunE: a.onCluster(func(ctx context.Context, c state.Cluster, args []string) error {
			if err := login.CheckName(args[0]); err != nil {
				return usageError{err}
			}
			err := cluster.RevokeLogin(ctx, a.administered(c), args[0])
			if err == nil {
				a.progress.say(fmt.Sprintf("Login %s is revoked.", args[0]))
			}
			return err
		}),
	}
}
