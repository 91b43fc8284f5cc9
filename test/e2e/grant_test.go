//go:build e2e

package e2e

import (
	"testing"

	"kelp/test/testhost"
)

func TestProposedGrantIsClearOfADirectorysAccounts(t *testing.T) {
	t.Parallel()
	s := newUser(t, newHost(t), "ann", testhost.UserOptions{SubIDs: testhost.NoSubIDs})
	check(t, s.Host.WriteFile("/etc/nsswitch.conf", "passwd: files sss\ngroup: files sss\nhosts: files dns\n", 0o644))
	check(t, s.WriteFile("bin/getent", `#!/bin/sh
case $* in
passwd) echo 'colleague:*:2000300000:100::/:/bin/sh' ;;
group) echo 'lab:*:2000400000:colleague' ;;
*) exit 2 ;;
esac
`, 0o755))
	s.prints("kelp doctor", "add the line ann:2000400001:65536 ", "echo ann:2000400001:7208960 | tee -a /etc/subuid /etc/subgid",
		"could not check accounts and grants that sss does not list")
}
