package resolvconf

import (
	"fmt"
	"testing"
)

func TestParse(t *testing.T) {
	for text, want := range map[string]string{
		"": "{[] [] false}",
		"\uFEFFnameserver\t192.0.2.1;first\r\n\r\n# nameserver 192.0.2.2\r\nsearch a b # c\r\nnameserver fe80::1%eth0": "{[192.0.2.1 fe80::1%eth0] [a b] false}",
		"nameserver\nnameserver x\nsearch a\ndomain b\n":                                                               "{[] [b] false}",
		"options use-vc\noptions ndots:2\n":                                                                            "{[] [] true}",
		"search a\nsearch .\n":                                                                                         "{[] [] false}",
	} {
		if got := fmt.Sprint(Parse(text)); got != want {
			t.Errorf("%q: got %s, want %s", text, got, want)
		}
	}
}
