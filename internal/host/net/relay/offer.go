package relay

import (
	"golang.org/x/sys/unix"

	"kelp/internal/host/net/poll"
)

// JoinUnless is Join, unless take has found the connection a way that needs no relay. take runs
// on a goroutine of its own, before a byte has moved. If it is nil, this is just Join.
func (ss *Streams) JoinUnless(take func() bool, accepted, dialled int, seen uint32, allowed func() bool, done func()) {
	if take == nil {
		ss.Join(accepted, dialled, seen, allowed, done)
		return
	}
	ss.loop.Remove(dialled)
	releaseACK(dialled) // take may wait for the server to accept.
	go func() {
		if take() {
			unix.Close(accepted)
			unix.Close(dialled)
			done()
			return
		}
		ss.loop.Post(func() {
			if !allowed() { // ResetDenied has not seen it.
				unix.Close(dialled)
			} else if ss.loop.Add(dialled, StreamEvents, poll.Func(nil)) == nil {
				ss.Join(accepted, dialled, 0, allowed, done)
				return
			}
			unix.Close(accepted)
			done()
		})
	}()
}
