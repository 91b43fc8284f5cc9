package mesh

import "sync/atomic"

// One lost piece costs its whole message, so a path that loses 1% of datagrams
// would lose a third of the bursts. A receiver that misses a piece therefore says
// so, and the sender then cuts that path's bursts into segments for a while. Each
// is a message of one datagram, and TCP meets only the loss that the hosts do.
// A node of a release that knows no reports ignores them.

const (
	// cutSegments is how many segments are sent singly after a report. Then whole
	// bursts are tried again, since only they can show that the loss has ended.
	cutSegments = 16384
	// reportSize covers the kind, three spare bytes and a message's ID.
	reportSize = 12
)

// lossReport answers the piece that showed a loss.
func lossReport(piece []byte) (r [reportSize]byte) {
	r[0] = kindLoss
	copy(r[4:], piece[8:pieceHeaderSize])
	return r
}

// recentIDs are those of the last messages that were sent in pieces. A report must
// name one, so nobody off the path can forge it.
type recentIDs [1024]atomic.Uint64

func (r *recentIDs) slot(id uint64) *atomic.Uint64 { return &r[id%uint64(len(r))] }

func (r *recentIDs) add(message []byte) {
	id := le.Uint64(messageID(message))
	r.slot(id).Store(id)
}

// take reports whether a report names a recent message, which none has named before.
func (r *recentIDs) take(report []byte) bool {
	id := le.Uint64(report[4:])
	return id != 0 && r.slot(id).CompareAndSwap(id, 0)
}

// cuts reports whether a burst is to be sent as its segments, and counts them if so.
func (p *path) cuts(segments int) bool {
	if p.toCut.Load() <= 0 {
		return false
	}
	p.toCut.Add(-int32(segments))
	return true
}
