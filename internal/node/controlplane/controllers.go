package controlplane

import (
	"context"
	"errors"
	"fmt"

	"k8s.io/client-go/rest"
	"k8s.io/component-base/logs"
	kcm "k8s.io/kubernetes/cmd/kube-controller-manager/app"
	kcmoptions "k8s.io/kubernetes/cmd/kube-controller-manager/app/options"
	scheduler "k8s.io/kubernetes/cmd/kube-scheduler/app"
	scheduleroptions "k8s.io/kubernetes/cmd/kube-scheduler/app/options"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component"
)

// clientFlags are the flags that the controller manager and the scheduler share.
func clientFlags(id nodefs.Identity) config.Flags {
	return config.Flags{
		"kubeconfig": nodefs.Kubeconfig(id),
		// Where there can be several of each, function lead elects.
		"leader-elect": "false",
		// Their metrics are in the API server's, since they share its registry.
		"secure-port": "0",
	}
}

func newControllerManager(n *plan.Node, keys keyFiles, watches *caches) (run func(ctx context.Context, isNew bool) error, err error) {
	o, err := kcmoptions.NewKubeControllerManagerOptions()
	if err != nil {
		return nil, err
	}
	known, disabled, aliases := kcm.KnownControllers(), kcm.ControllersDisabledByDefault(), kcm.ControllerAliases()
	groups := o.Flags(known, disabled, aliases)
	o.ParsedFlags = &groups
	flags := clientFlags(nodefs.ControllerManager).With(config.Flags{
		"controllers":                      "*,bootstrap-signer-controller,token-cleaner-controller",
		"use-service-account-credentials":  "true",
		"service-account-private-key-file": nodefs.ServiceAccountKey,
		"root-ca-file":                     nodefs.CACert,
		"cluster-signing-cert-file":        keys.signerCert,
		"cluster-signing-key-file":         keys.signerKey,
		"cluster-name":                     n.Cluster,
		"flex-volume-plugin-dir":           nodefs.FlexVolumes,
		// At start it makes an account and a token for each of some forty
		// controllers through one client, which by default may send 20 a second.
		"kube-api-qps":   "200",
		"kube-api-burst": "400",
	}).With(n.Config.ControllerManager.Flags)
	if err := component.SetFlags(component.FlagSet(groups), "controllerManager", flags); err != nil {
		return nil, err
	}
	if err := applyVerbosity(flags); err != nil {
		return nil, fmt.Errorf("controllerManager.flags.v: %w", err)
	}
	return func(ctx context.Context, isNew bool) error {
		c, err := o.Config(ctx, known, disabled, aliases)
		if err != nil {
			return err
		}
		if c.Client, err = withBackgroundAccounts(ctx, c.Kubeconfig, isNew); err != nil {
			return err
		}
		if err := deferPolicyStatus(ctx, c); err != nil {
			return err
		}
		// Only now, since a watch that begins before the others would pass for all of them.
		c.Kubeconfig.Wrap(watches.observe)
		return kcm.Run(ctx, c.Complete())
	}, nil
}

func newScheduler(n *plan.Node, watches *caches) (run func(context.Context) error, err error) {
	o := scheduleroptions.NewOptions()
	flags := clientFlags(nodefs.Scheduler).With(n.Config.Scheduler.Flags)
	if err := component.SetFlags(component.FlagSet(*o.Flags), "scheduler", flags); err != nil {
		return nil, err
	}
	if err := applyVerbosity(flags); err != nil {
		return nil, fmt.Errorf("scheduler.flags.v: %w", err)
	}
	return func(ctx context.Context) error {
		c, s, err := scheduler.Setup(ctx, o)
		if err != nil {
			return err
		}
		// Setup has made the clients, which share this one.
		core, ok := c.Client.CoreV1().RESTClient().(*rest.RESTClient)
		if !ok {
			return errors.New("its client is of an unknown kind")
		}
		core.Client.Transport = watches.observe(core.Client.Transport)
		return scheduler.Run(ctx, c, s)
	}, nil
}

// applyVerbosity honours a component's -v for the process, which has one log.
func applyVerbosity(flags config.Flags) error {
	level, ok := flags["v"]
	if !ok {
		return nil
	}
	_, err := logs.GlogSetter(level)
	return err
}
