package component

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
)

type watchError struct {
	at  time.Time
	err error
}

var lastWatchError atomic.Pointer[watchError]

// rememberWatchErrors keeps what informers only log: they try again for ever,
// and their component waits in silence.
func rememberWatchErrors() {
	utilruntime.ErrorHandlers = append(utilruntime.ErrorHandlers, func(_ context.Context, err error, _ string, details ...any) {
		if err != nil && slices.Contains(details, any("reflector")) {
			lastWatchError.Store(&watchError{time.Now(), err})
		}
	})
}

// LastWatchError says when and why an informer of this process last failed, if one has.
func LastWatchError() (time.Time, error) {
	if last := lastWatchError.Load(); last != nil {
		return last.at, last.err
	}
	return time.Time{}, nil
}
