package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"kelp/internal/host/kubeconfig"
	"kelp/internal/host/probe"
	"kelp/internal/host/state"
	"kelp/internal/host/systemd"
)

// serviceVariables are what kelp up reads from its environment, and a service
// would not otherwise have.
var serviceVariables = []string{
	"PATH", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy",
	"DOCKER_CONFIG", "REGISTRY_AUTH_FILE", "SSL_CERT_FILE",
}

// ServiceName is the name of the cluster's systemd user unit.
func ServiceName(c state.Cluster) string { return "kelp-" + c.Name + ".service" }

func homeVariable(c state.Cluster) string { return "KELP_HOME=" + string(c.Home) }

func describeService(c state.Cluster, program, kubeconfig string, environ []string) systemd.Service {
	machine, _ := os.ReadFile("/etc/machine-id")
	s := systemd.Service{
		Description: "kelp cluster " + c.Name,
		Machine:     strings.TrimSpace(string(machine)),
		// A host that has just booted may be very busy.
		Command:     []string{program, "up", "--foreground", "--keep-context", "--timeout=30m", "--name=" + c.Name, "--kubeconfig=" + kubeconfig},
		Environment: []string{homeVariable(c)},
	}
	for _, variable := range slices.Sorted(slices.Values(environ)) {
		if name, _, _ := strings.Cut(variable, "="); slices.Contains(serviceVariables, name) {
			s.Environment = append(s.Environment, variable)
		}
	}
	return s
}

// findService returns the cluster's unit file, and its text if it is installed.
func findService(c state.Cluster) (file systemd.UnitFile, text string, err error) {
	if file, err = systemd.FindUnit(ServiceName(c)); err == nil {
		text, err = file.Read()
	}
	if text != "" && !slices.Contains(strings.Split(text, "\n"), systemd.EnvironmentLine(homeVariable(c))) {
		return file, "", fmt.Errorf("%s is not the service of the cluster in %s; remove it, or use another --name", file, c.Dir())
	}
	return file, text, err
}

// HasService reports whether the cluster's unit is installed.
func HasService(c state.Cluster) bool {
	_, text, _ := findService(c)
	return text != ""
}

// InstallService hands the cluster to the user's systemd, and returns once it
// is up there. A cluster that runs by other means is restarted.
func InstallService(ctx context.Context, c state.Cluster, kubeconfigPath string, p Progress) error {
	program, err := os.Executable()
	file, old, findErr := findService(c)
	_, loadErr := loadToStart(c, UpOptions{})
	if err := errors.Join(err, findErr, loadErr, kubeconfig.Check(kubeconfigPath)); err != nil {
		return err
	}
	manager, err := systemd.Connect(ctx)
	if err != nil {
		return fmt.Errorf("%w; log in directly, not through su or sudo, or have another supervisor run: %s", err, Command(c, "up --foreground"))
	}
	defer manager.Close()

	text := describeService(c, program, kubeconfigPath, os.Environ()).Text()
	if err := file.Install(text); err != nil {
		return fmt.Errorf("write the unit: %w", err)
	}
	if err := manager.Reload(ctx); err != nil {
		return err
	}
	if text != old || !manager.Active(ctx, file.Name()) {
		if err := manager.Stop(ctx, file.Name()); err != nil {
			return err
		}
		if _, err := Down(ctx, c, nil, p); err != nil && !errors.Is(err, ErrNotFound) {
			return err
		}
	}
	done := p.Step("Starting " + file.Name())
	if err := manager.Start(ctx, file.Name()); err != nil {
		if ctx.Err() != nil {
			return fmt.Errorf("%w; the service is installed and goes on starting", context.Cause(ctx))
		}
		// Left installed, it would fail again every few seconds.
		return errors.Join(fmt.Errorf("%w\nThe service is not installed. To see the cause, run %s or journalctl --user -u %s", err, Command(c, "up"), file.Name()),
			removeService(ctx, file))
	}
	done()
	if user := probe.CurrentUser(ctx); !systemd.Lingers(user.Name) {
		p.Note("the cluster stops at your last logout and starts at your next login; to keep it running, and to start it at boot, run: loginctl enable-linger")
	}
	return nil
}

// CancelService stops the cluster's service if that is on its way up, and
// reports whether it was. systemd would take any other end of a start for a
// failure, and start it again.
func CancelService(ctx context.Context, c state.Cluster, p Progress) (wasStarting bool, err error) {
	if !HasService(c) {
		return false, nil
	}
	manager, err := systemd.Connect(ctx)
	if err != nil {
		return false, nil // No manager runs the unit now.
	}
	defer manager.Close()
	if !manager.Starting(ctx, ServiceName(c)) {
		return false, nil
	}
	done := p.Step("Stopping " + ServiceName(c))
	if err := manager.Stop(ctx, ServiceName(c)); err != nil {
		return true, err
	}
	done()
	return true, nil
}

// UninstallService stops the cluster's service and removes it, keeping the
// cluster's data. It reports whether there was one.
func UninstallService(ctx context.Context, c state.Cluster, p Progress) (existed bool, err error) {
	file, text, err := findService(c)
	if text == "" {
		return false, err
	}
	done := p.Step("Removing " + file.Name())
	if err := removeService(ctx, file); err != nil {
		return true, err
	}
	done()
	return true, nil
}

func removeService(ctx context.Context, file systemd.UnitFile) error {
	manager, err := systemd.Connect(ctx)
	if err != nil {
		return file.Remove() // No manager runs the unit now.
	}
	defer manager.Close()
	if err := manager.Stop(ctx, file.Name()); err != nil {
		return err
	}
	if err := file.Remove(); err != nil {
		return err
	}
	return manager.Reload(ctx)
}
