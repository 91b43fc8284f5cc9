package kubelet

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"kelp/internal/contract/plan"
)

func TestMarkingIsTriedAgainUnlessRefused(t *testing.T) {
	const pod = `{"metadata": {"namespace": "default", "name": "web"}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}}`
	const noAnswer = 0
	for code, again := range map[int]bool{
		http.StatusOK: false, http.StatusForbidden: false, http.StatusInternalServerError: false,
		http.StatusConflict: true, noAnswer: true,
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			switch {
			case r.Method == http.MethodGet:
				_, _ = fmt.Fprintf(w, `{"items": [%s]}`, pod)
			case code == noAnswer:
				panic(http.ErrAbortHandler)
			default:
				w.WriteHeader(code)
				_, _ = fmt.Fprint(w, pod)
			}
		}))
		t.Cleanup(server.Close)
		err := markPods(t.Context(), kubernetes.NewForConfigOrDie(&rest.Config{Host: server.URL}), podsOf(&plan.Node{Name: "kelp"}), nil)
		if (err != nil) != again {
			t.Errorf("after status %d, the error is %v", code, err)
		}
	}
}
