//go:build vm

package vm

import "testing"

func TestService(t *testing.T) {
	root := asRoot(t)
	s := newUser(root, "sue")
	// Each of these characters means something in a unit file.
	const odd = `odd 100%h $HOME "é' \n;`
	env := "export KELP_HOME=~/" + quote(odd) + "/state PATH=~/" + quote(odd) + ":$PATH; "
	s.run("mkdir -p " + quote(odd) + "; cp /usr/local/bin/kelp " + quote(odd))
	const keeper, running = "pgrep -u sue -x kelp-keeper", "systemctl --user is-active kelp-kelp"

	s.run(env+"kelp service install 2>&1", "runs as kelp-kelp.service", "loginctl enable-linger")
	s.run(env+"kelp status", "running", odd, "the kernel enforces CPU, memory and PID limits", "kelp-kelp.service")
	first := s.run(keeper)
	s.run("cat /proc/"+first+"/cgroup; readlink /proc/"+first+"/exe", "/kelp-kelp.service/kelp-keeper", odd)
	s.run(env + "kelp service install")
	s.equals(keeper, first)
	s.fails("kelp service install", "is not the service of the cluster in")

	t.Log("a cluster that fails is restarted")
	s.run("kill -KILL " + first)
	second := s.eventually(keeper + " | grep -vx " + first)
	s.eventually(running)

	t.Log("with lingering, it outlives the logout")
	root.run("loginctl enable-linger sue")
	s.logOut()
	root.eventually("loginctl show-user sue -p State", "lingering")
	// Without lingering, logind stops the user's systemd after 10 seconds.
	root.equals("sleep 15; "+keeper, second)

	t.Log("and starts at boot")
	boot := root.run("cat /proc/sys/kernel/random/boot_id")
	_, _ = root.try("systemctl reboot", nil) // The connection may end first.
	waitFor(t, func() error {
		root = logIn(t, "root")
		_, err := root.try("grep -v "+boot+" /proc/sys/kernel/random/boot_id", nil)
		return err
	})
	root.eventually(keeper)
	s = logIn(t, "sue")
	s.eventually(running)
	s.run(env+"kelp logs keeper", "stopped")

	t.Log("kelp down is no failure")
	s.run(env + "kelp down")
	s.eventually("systemctl --user show kelp-kelp -p SubState -p Result", "SubState=dead", "Result=success")

	s.run(env+"kelp service uninstall 2>&1", "is removed")
	s.equals("find ~/.config/systemd ! -type d; systemctl --user show kelp-kelp -p LoadState", "LoadState=not-found")
	s.run(env+"kelp service uninstall 2>&1", "has no service")
	s.run(env+"kelp status", "stopped")

	t.Log("a service that cannot start is not left behind")
	root.run("sysctl kernel.unprivileged_userns_clone=0")
	defer root.run("sysctl kernel.unprivileged_userns_clone=1")
	s.fails("("+env+"kelp service install)", "The service is not installed")
	s.equals("find ~/.config/systemd ! -type d", "")
}

func TestServiceThatIsStillStarting(t *testing.T) {
	s := newUser(asRoot(t), "tom")
	const state = "systemctl --user show kelp-kelp -p LoadState -p ActiveState -p Result"
	const awaitKeeper = "until pgrep -u tom -x kelp-keeper; do sleep 0.2; done; "
	s.run("exec 2>&1; kelp service install & "+awaitKeeper+"kill $!; ! wait $!", "goes on starting")
	s.run(state, "ActiveState=activating")

	t.Log("kelp down is not taken for a failure, which would be followed by a restart")
	s.run("kelp down 2>&1", "is stopped")
	s.run(state, "LoadState=loaded", "ActiveState=inactive", "Result=success")

	t.Log("kelp delete removes the service too")
	s.run("systemctl --user start --no-block kelp-kelp; " + awaitKeeper + "kelp delete --yes")
	s.run(state, "LoadState=not-found")
	s.equals("find ~/.config/systemd ! -type d; kelp list -o json | jq length; pgrep -u tom kelp || [ $? = 1 ]", "0")
}
