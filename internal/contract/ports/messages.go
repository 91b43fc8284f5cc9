package ports

import "kelp/internal/sys/wire"

// The formats of the two messages.
var (
	RequestFormat = wire.Format[Request]{MaxBytes: 4 << 20, MaxValues: 1 << 17}
	ReportFormat  = wire.Format[Report]{MaxBytes: 4 << 20, MaxValues: 1 << 17}
)

// Request is the whole set of listeners that the node wants. Where two ask for
// one port, the one that is open keeps it, or else the earlier gets it. But one
// that was shifted to a port always gives way to one that asked for it.
type Request struct {
	Listeners []Listener `json:"listeners"`
}

// Report has a result for each listener of the latest request, in its order, but
// none for a spare that is not needed.
type Report struct {
	Results []Result `json:"results"`
}
