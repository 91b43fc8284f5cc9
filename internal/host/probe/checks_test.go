package probe

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"kelp/internal/host/sandbox/userns"
)

// kind returns a host on which everything works.
func kind() Capabilities {
	ids := userns.Map{{Start: 1000, Count: 1}, {Start: 100000, Count: 65536}}
	return Capabilities{
		User: User{UID: 1000, GID: 1000, Name: "ann"}, IDs: userns.IDs{UIDs: ids, GIDs: ids},
		Folder: "/state", FreeBytes: 1 << 40, Limits: Limits{OpenFiles: 1 << 20, Processes: 1 << 20},
		Policy: Policy{Program: "/home/ann/bin/kelp"},
	}
}

func TestHostsAreJudgedWithCauseAndRemedy(t *testing.T) {
	if c := kind(); Refusal(c.Checks()) != nil {
		t.Fatal(Refusal(c.Checks()))
	}
	for name, c := range map[string]struct {
		change  func(*Capabilities)
		refused bool
		// says is in the refusal or a warning, and asks is in the admin's list.
		says, asks string
	}{
		"root": {func(c *Capabilities) { c.RealRoot = true }, true, "ordinary user", ""},
		"namespaces off": {func(c *Capabilities) {
			c.Namespaces, c.NamespaceSwitch = "no space left on device", Switch{"user.max_user_namespaces", "15000"}
		}, true, "sysctl -w user.max_user_namespaces=15000", ">>/etc/sysctl.d/90-kelp.conf"},
		"AppArmor": {func(c *Capabilities) {
			c.Inside.Mounts, c.Inside.Network, c.NamespaceSwitch = "permission denied", "permission denied", Switch{apparmorSwitch, "0"}
		}, true, "AppArmor restricts", `profile kelp "/{usr/bin/kelp,usr/local/bin/kelp,home/ann/bin/kelp}" flags=(unconfined) {` + "\n  userns,"},
		"AppArmor, and a path with syntax": {func(c *Capabilities) {
			c.Namespaces, c.NamespaceSwitch, c.Policy.Program = "permission denied", Switch{apparmorSwitch, "0"}, "/home/änn@corp/**\n@{HOME}"
		}, true, "AppArmor restricts", `"/{usr/bin/kelp,usr/local/bin/kelp,home/\303\244nn@corp/\*\*\012@\{HOME\}}"`},
		"AppArmor, and a path that ends like a usual one": {func(c *Capabilities) {
			c.Namespaces, c.NamespaceSwitch, c.Policy.Program = "permission denied", Switch{apparmorSwitch, "0"}, "/local/bin/kelp"
		}, true, "AppArmor restricts", `,local/bin/kelp}"`},
		"no veth": {func(c *Capabilities) { c.Inside.Network = "no veth; ask an admin to run: modprobe veth" }, true, "no veth", "Required modprobe veth\n"},
		"no tproxy": {func(c *Capabilities) {
			c.Inside.Network, c.Inside.NetworkFallback = "slower; an admin can run: modprobe nft_tproxy", true
		}, false, "slower", "Optional modprobe nft_tproxy\n"},
		"no overlay":    {func(c *Capabilities) { c.Inside.Overlay = "invalid argument" }, false, "copies its whole image", ""},
		"no sockets":    {func(c *Capabilities) { c.Inside.Sockets = "make a socket: not permitted" }, true, "KELP_HOME", ""},
		"a full disk":   {func(c *Capabilities) { c.FreeBytes = 1 << 20 }, true, "only 1 MiB free", ""},
		"a filled disk": {func(c *Capabilities) { c.FreeBytes = 1 << 29 }, false, "evicts pods", ""},
		"few files":     {func(c *Capabilities) { c.Limits.OpenFiles = 512 }, true, "only 512 files", "Required echo ann - nofile"},
		"few processes": {func(c *Capabilities) { c.Limits.Processes = 100 }, true, "ulimit -u", "Required echo ann - nproc"},
		"no keys":       {func(c *Capabilities) { c.Limits.Keys = "used up" }, true, "kernel.keys.maxkeys", "kernel.keys.maxkeys=2000"},
		"SELinux":       {func(c *Capabilities) { c.Policy.SELinuxEnforcing = true }, false, "seLinuxOptions are accepted and have no effect", ""},
		"swap":          {func(c *Capabilities) { c.Policy.Swap = true }, false, "Secrets may be written", ""},
	} {
		host := kind()
		c.change(&host)
		refusal := Refusal(host.Checks())
		said := strings.Join(Warnings(host.Checks()), "\n")
		if strings.Contains(said, "GiB free") {
			t.Errorf("%s: a figure that will not last is among the notes: %s", name, said)
		}
		for _, check := range host.Checks() {
			if check.Level == Warning && slices.Contains(passing, check.Name) {
				said += check.String()
			}
		}
		if refusal != nil {
			said = refusal.Error()
		}
		var asked strings.Builder
		for _, r := range host.Requests() {
			asked.WriteString(map[bool]string{true: "Required ", false: "Optional "}[r.Required] + r.Commands + "\n")
		}
		if (refusal != nil) != c.refused || !strings.Contains(said, c.says) || !strings.Contains(asked.String(), c.asks) {
			t.Errorf("%s: refused: %v\nsaid: %s\nasked: %s", name, refusal != nil, said, &asked)
		}
	}
}

func TestAUsersNameStaysText(t *testing.T) {
	for _, name := range []string{"ann", `CORP\ann`, "ann smith", "a'; echo b", "$(echo c)"} {
		if out, err := exec.Command("sh", "-c", "printf %s "+quote(name)).Output(); err != nil || string(out) != name {
			t.Errorf("%q came out as %q, %v", name, out, err)
		}
	}
}

func TestOnlySwapOnDiskCounts(t *testing.T) {
	const heading = "Filename\tType\tSize\tUsed\tPriority\n"
	for table, want := range map[string]bool{"": false, heading: false, heading + "/dev/zram0 partition 1 0 100\n": false, heading + "/swapfile file 1 0 -2\n": true} {
		if swapsToDisk(table) != want {
			t.Errorf("%q: want %v", table, want)
		}
	}
}
