package cli

import (
	"context"
	"os"
	"os/signal"
	"syscall"
	"time"
)

// sameSignal is the time within which two signals count as one, since a
// wrapper such as timeout sends one to kelp and one to its group.
const sameSignal = 100 * time.Millisecond

// onSecondInterrupt returns a channel that is closed at the Ctrl-C or SIGTERM
// after the one that ends ctx. A third ends the process.
func (a *app) onSecondInterrupt(ctx context.Context) (second <-chan struct{}, stop func()) {
	signals, hangups := make(chan os.Signal, 1), make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	// A terminal that closes may send several, and means no hurry by it.
	if !signal.Ignored(syscall.SIGHUP) {
		signal.Notify(hangups, syscall.SIGHUP)
	}
	closed := make(chan struct{})
	watching, stop := context.WithCancel(context.Background())
	go func() {
		defer signal.Stop(signals)
		defer signal.Stop(hangups)
		select {
		case <-ctx.Done():
		case <-watching.Done():
			return
		}
		hint := time.After(500 * time.Millisecond)
		for first := time.Now(); ; {
			select {
			case <-hint:
				a.progress.say("The pods have their grace periods; another Ctrl-C kills them.")
			case <-signals:
				if time.Since(first) > sameSignal {
					a.progress.say("Killing the pods.")
					close(closed)
					return
				}
			case <-watching.Done():
				return
			}
		}
	}()
	return closed, stop
}
