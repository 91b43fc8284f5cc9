// Package ports is the protocol by which a node asks the network agent for
// listeners on the host. The node sends the whole set that it wants, whenever
// the set changes; the agent answers with the state of each listener, whenever
// that changes. The agent trusts nothing that it reads here.
package ports

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"unicode"
)

// Limits of one request.
const (
	// MaxListeners is how many listeners are served. Each further one gets a
	// result that says so.
	MaxListeners    = 1024
	MaxSourceRanges = 256
	MaxTargets      = 256
	// MaxText bounds an ID and an owner, in bytes.
	MaxText = 512
)

// Shift turns a port that the host forbids into the usual one for it: 80 into 8080,
// and 443 into 8443.
const Shift = 8000

// Protocol is a transport, spelled as Kubernetes spells it.
type Protocol string

// The protocols that can be published.
const (
	TCP Protocol = "TCP"
	UDP Protocol = "UDP"
)

// Listener asks for one port on the host.
type Listener struct {
	// ID is unique in a set, and names the listener in results.
	ID string `json:"id"`
	// Owner tells the user what the port is for: "Service default/web".
	Owner    string   `json:"owner"`
	Protocol Protocol `json:"protocol"`
	// Port is the port asked for. The user's config may map it to another. If it
	// does not, a port that the host forbids opens Shift higher, unless Exact is set.
	Port  uint16 `json:"port"`
	Exact bool   `json:"exact,omitempty"`
	// Scheme is "http" or "https" if the port is known to speak that.
	Scheme string `json:"scheme,omitempty"`
	// Spare is the ID of another listener that leads to the same place. It stands
	// in for this one while this one cannot open.
	Spare string `json:"spare,omitempty"`
	// OnDemand keeps a spare closed, and without a result, until it is first needed.
	OnDemand bool `json:"onDemand,omitempty"`
	// HostIP narrows the listener to one host address. It cannot reach beyond
	// loopback and the address that the user published. An unspecified address
	// or the node's own means the same as none.
	HostIP netip.Addr `json:"hostIP,omitzero"`
	// Targets are where connections go: addresses in the cluster's ranges. Those
	// of the client's IP version take turns, or all if there is none. With no
	// target the port is held, and clients are refused.
	Targets []netip.AddrPort `json:"targets"`
	// SourceRanges, if there are any, are the only clients admitted. They apply
	// to a client's address on the host's network, loopback included.
	SourceRanges []netip.Prefix `json:"sourceRanges,omitempty"`
}

// Socket is a port of the host. The unspecified address stands for all of its IP version.
type Socket struct {
	Protocol Protocol       `json:"protocol"`
	Address  netip.AddrPort `json:"address"`
}

// Held is a socket that an agent has open, and what for.
type Held struct {
	Socket
	Owner string `json:"owner"`
}

// Reason classifies a problem. It suits the reason of a Kubernetes event.
type Reason string

// Why a listener is not open.
const (
	PortTaken          Reason = "PortTaken"
	PortPrivileged     Reason = "PortPrivileged"
	AddressUnavailable Reason = "AddressUnavailable"
	NotPublishable     Reason = "NotPublishable"
)

// Result is the state of one Listener.
type Result struct {
	ID       string   `json:"id"`
	Owner    string   `json:"owner"`
	Protocol Protocol `json:"protocol"`
	Port     uint16   `json:"port"`
	// Addresses are where the host listens. A listener on every address shows
	// the unspecified one.
	Addresses []netip.AddrPort `json:"addresses,omitempty"`
	// Reachable are addresses at which clients reach the listener, best first
	// and never unspecified.
	Reachable []netip.Addr `json:"reachable,omitempty"`
	// URL works from the host. It may be that of the spare, even beside a Problem.
	URL string `json:"url,omitempty"`
	// Moved says why Addresses have another port than the one asked for, unless the
	// user's config is the cause.
	Moved string `json:"moved,omitempty"`
	// Reason, Problem and Remedy are set while the listener is not open. The
	// agent keeps trying.
	Reason  Reason `json:"reason,omitempty"`
	Problem string `json:"problem,omitempty"`
	Remedy  string `json:"remedy,omitempty"`
}

// Message is the problem and its remedy in one line, or empty for a listener
// that is open.
func (r Result) Message() string {
	if r.Problem == "" {
		return ""
	}
	message := fmt.Sprintf("publish %s port %d: %s", r.Protocol, r.Port, r.Problem)
	if r.Remedy != "" {
		message += "; " + r.Remedy
	}
	if r.URL != "" {
		message += "; meanwhile use " + r.URL
	}
	return message
}

// Check reports what is wrong with the listener's form.
func (l Listener) Check() error {
	switch {
	case l.Protocol != TCP && l.Protocol != UDP:
		return errors.New("only TCP and UDP can be published")
	case l.Port == 0:
		return errors.New("the port is 0")
	case l.Scheme != "" && l.Scheme != "http" && l.Scheme != "https":
		return errors.New("the scheme is neither http nor https")
	case l.HostIP.Zone() != "":
		return errors.New("the host address has a zone")
	case len(l.SourceRanges) > MaxSourceRanges:
		return fmt.Errorf("it has %d source ranges, and the limit is %d", len(l.SourceRanges), MaxSourceRanges)
	case len(l.Targets) > MaxTargets:
		return fmt.Errorf("it has %d targets, and the limit is %d", len(l.Targets), MaxTargets)
	}
	for _, target := range l.Targets {
		if !target.IsValid() || target.Port() == 0 {
			return errors.New("a target lacks its address or port")
		}
	}
	for _, source := range l.SourceRanges {
		if !source.IsValid() {
			return errors.New("a source range is empty")
		}
	}
	return nil
}

// Printable makes the node's text fit for the user's terminal.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, text[:min(len(text), MaxText)])
}
