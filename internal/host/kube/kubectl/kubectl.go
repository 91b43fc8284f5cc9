// Package kubectl is upstream's kubectl.
package kubectl

import (
	"os"

	_ "k8s.io/client-go/plugin/pkg/client/auth" // As in upstream's build.
	"k8s.io/component-base/cli"
	"k8s.io/component-base/logs"
	"k8s.io/kubectl/pkg/cmd"
	cmdutil "k8s.io/kubectl/pkg/cmd/util"
)

// Main runs kubectl with os.Args, and exits the process if that fails.
func Main() {
	// Plugins and .kuberc are looked up, and logged, before flags are parsed. A
	// bad level is reported then.
	_, _ = logs.GlogSetter(cmd.GetLogVerbosity(os.Args))
	cmdutil.CheckErr(cli.RunNoErrOutput(cmd.NewDefaultKubectlCommand()))
}
