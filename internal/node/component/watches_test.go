package component

import (
	"errors"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/tools/cache"
)

// Nothing but a key in its log line tells an informer's error from any other.
func TestAnInformersErrorIsRememberedAndNoOther(t *testing.T) {
	rememberWatchErrors()
	cause := errors.New("the API is not served")
	cache.DefaultWatchErrorHandler(t.Context(), cache.NewReflector(&cache.ListWatch{}, &metav1.Status{}, nil, 0), cause)
	utilruntime.HandleError(errors.New("another error"))
	if _, got := LastWatchError(); !errors.Is(got, cause) {
		t.Errorf("the last error of a watch is %v", got)
	}
}
