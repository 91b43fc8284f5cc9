package sysctl

import (
	"strings"
	"testing"
)

func TestCheck(t *testing.T) {
	for _, c := range []struct{ handler, name, value, want string }{
		{"", "net.core.somaxconn", "777", ""},
		{"", "net/ipv4/conf/eth0/forwarding", "1", ""},
		{"", "kernel.shm_rmid_forced", "1", ""},
		{"", "net.core.somaxconn", "many", `refuses the value "many"`},
		{"", "net.core.absent", "1", "no such setting"},
		{"", "vm.absent", "1", "whole host"},
		{"", "net/../vm/absent", "1", "whole host"},
		{"gvisor", "net.core.somaxconn", "777", "gVisor"},
	} {
		err := Check(c.handler, c.name, c.value)
		if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}
