package mesh

import (
	"cmp"
	"encoding/hex"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"golang.zx2c4.com/wireguard/device"

	"kelp/internal/contract/member"
)

// Peer is the state of the way to another node.
type Peer struct {
	Name string `json:"name"`
	// Endpoint is where its packets are sent.
	Endpoint netip.AddrPort `json:"endpoint,omitzero"`
	// LastHandshake is zero if it has never answered. A peer that is there makes
	// one at least every three minutes.
	LastHandshake time.Time `json:"lastHandshake,omitzero"`
	// MTU is that of the path between the hosts, once it is in use.
	MTU int `json:"mtu,omitempty"`
}

func (ps *peers) status() (list []Peer) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	sessions, _ := readSessions(ps.device)
	for _, m := range ps.members {
		if s, ok := sessions[m.MeshKey]; ok {
			p := Peer{Name: m.Name, Endpoint: cmp.Or(s.at, m.Endpoint), LastHandshake: s.handshake}
			if path := ps.bind.path(s.at); path != nil && path.used.Load() {
				p.MTU = int(path.mtu.Load())
			}
			list = append(list, p)
		}
	}
	return list
}

// session is what WireGuard knows of a peer.
type session struct {
	at        netip.AddrPort
	handshake time.Time
}

func readSessions(d *device.Device) (map[member.Key]session, error) {
	text, err := d.IpcGet()
	sessions := map[member.Key]session{}
	var key member.Key
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		s := sessions[key]
		switch number, _ := strconv.ParseInt(value, 10, 64); {
		case name == "public_key":
			_, _ = hex.Decode(key[:], []byte(value))
			s = session{}
		case name == "endpoint":
			s.at, _ = netip.ParseAddrPort(value)
		case name == "last_handshake_time_sec" && number != 0:
			s.handshake = time.Unix(number, 0)
		case name == "last_handshake_time_nsec":
			s.handshake = s.handshake.Add(time.Duration(number))
		default:
			continue
		}
		sessions[key] = s
	}
	return sessions, err
}
