package cli

import (
	"io"
	"runtime"

	"github.com/spf13/cobra"

	"kelp/internal/sys/version"
)

func (a *app) version() *cobra.Command {
	cmd := &cobra.Command{Use: "version", Short: "Print the versions of kelp and of what it carries", Args: cobra.NoArgs}
	format := addFormat(cmd)
	cmd.RunE = func(*cobra.Command, []string) error {
		parts := [][2]string{
			{"kelp", version.Kelp}, {"kubernetes", version.Kubernetes}, {"etcd", version.Etcd},
			{"containerd", version.Containerd}, {"runc", version.Runc}, {"gvisor", version.GVisor},
			{"go", runtime.Version()}, {"platform", runtime.GOOS + "/" + runtime.GOARCH},
		}
		byName := map[string]string{}
		for _, part := range parts {
			byName[part[0]] = part[1]
		}
		return format.print(a.Out, byName, func(w io.Writer) {
			for _, part := range parts {
				printf(w, "%s\t%s\n", part[0], part[1])
			}
		})
	}
	return cmd
}
