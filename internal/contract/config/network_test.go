package config

import (
	"encoding/json"
	"strings"
	"testing"
)

func TestNetworkChecks(t *testing.T) {
	for text, want := range map[string]string{
		`{"publishAddress":"::","driver":"lxc-user-nic","bridge":"br0","hostLoopbackPorts":[1,2],"allowEgress":["169.254.1.0/24"]}`: "",
		`{"portMappings":[{"port":53,"hostPort":5353,"protocol":"TCP"},{"port":53,"hostPort":5353,"protocol":"UDP"}]}`:              "",

		`{"publishAddress":"::ffff:192.0.2.1"}`:                              "publishAddress: write ::ffff:192.0.2.1 as 192.0.2.1",
		`{"publishAddress":"224.0.0.1"}`:                                     "publishAddress: cannot listen",
		`{"portMappings":[{"port":80}]}`:                                     "portMappings[0].hostPort",
		`{"portMappings":[{"port":80,"hostPort":81,"protocol":"tcp"}]}`:      "portMappings[0].protocol",
		`{"portMappings":[{"port":1,"hostPort":2},{"port":1,"hostPort":3}]}`: "portMappings[1].port: 1 is mapped twice",
		`{"portMappings":[{"port":1,"hostPort":3},{"port":2,"hostPort":3}]}`: "portMappings[1].hostPort",
		`{"hostLoopbackPorts":[7,7]}`:                                        "hostLoopbackPorts[1]",
		`{"hostLoopbackPorts":[` + strings.Repeat("1,", 128) + `1]}`:         "the limit is 128",
		`{"denyEgress":["10.0.0.1/8"]}`:                                      "denyEgress[0]: 10.0.0.1/8 has host bits",
		`{"denyEgress":[""]}`:                                                "denyEgress[0]: want a range",
		`{"allowEgress":["127.0.0.0/8"]}`:                                    "hostLoopbackPorts",
		`{"allowEgress":["10.0.0.0/8"],"denyEgress":["10.0.0.0/8"]}`:         "also under",
		`{"driver":"vpnkit"}`:                                                "network.driver",
		`{"bridge":"br0"}`:                                                   "network.bridge: applies only",
		`{"driver":"lxc-user-nic","bridge":"--help"}`:                        "network.bridge",
	} {
		var n Network
		if err := json.Unmarshal([]byte(text), &n); err != nil {
			t.Fatal(err)
		}
		if err := n.validate(); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%.80s: got %v, want %q", text, err, want)
		}
	}
}

func TestHostPort(t *testing.T) {
	n := Network{PortMappings: []PortMapping{{Port: 80, HostPort: 8080}, {Port: 443, HostPort: 8443, Protocol: "TCP"}}}
	if got := [...]uint16{n.HostPort("UDP", 80), n.HostPort("TCP", 443), n.HostPort("UDP", 443)}; got != [...]uint16{8080, 8443, 443} {
		t.Errorf("got %v", got)
	}
}
