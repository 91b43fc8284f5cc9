package resolvconf

import (
	"fmt"
	"testing"
)

func TestParse(t *testing.T) {
	for text, want := range map[string]string{
		"": "{[] []}",
		"\uFEFFnameserver\t192.0.2.1;first\r\n\r\n# nameserver 192.0.2.2\r\nsearch a b # c\r\nnameserver fe80::1%eth0": "{[192.0.2.1 fe80::1%eth0] [a b]}",
		"nameserver\nnameserver x\nsearch a\ndomain b\n":                                                               "{[] [b]}",
		"search a\nsearch .\n": "{[] []}",
	} {
		if got := fmt.Sprint(Parse(text)); got != want {
			t.Errorf("%q: got %s, want %s", text, got, want)
		}
	}
}
