package controlplane

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

type answering int

func (a answering) RoundTrip(*http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: int(a), Body: http.NoBody}, nil
}

func TestCachesFollowTheLastAnswerToEachWatch(t *testing.T) {
	c := newCaches("kube-scheduler", false)
	get := func(target string, status int) error {
		response, err := c.observe(answering(status)).RoundTrip(httptest.NewRequest(http.MethodGet, target, nil))
		if err != nil {
			t.Fatal(err)
		}
		response.Body.Close()
		return c.check()
	}
	if err := get("/api/v1/namespaces/a/pods/gone", 404); !errors.Is(err, errFilling) {
		t.Errorf("before any watch: %v", err)
	}
	if err := get("/api/v1/pods?watch=true", 429); !errors.Is(err, errFilling) {
		t.Errorf("before any answer: %v", err)
	}
	if err := get("/api/v1/pods?watch=true", 403); err == nil || len(c.health(t.Context()).Problems) != 1 {
		t.Errorf("after a refusal: %v", err)
	}
	if err := errors.Join(get("/api/v1/pods?watch=true", 200), get("/api/v1/pods?watch=true", 500)); err != nil {
		t.Errorf("after a watch that works: %v", err)
	}
	if err := get("/apis/a/v1/things?limit=500&resourceVersion=0", 404); !apierrors.IsNotFound(err) || !strings.Contains(err.Error(), "/apis/a/v1/things") {
		t.Errorf("with an API that is not served: %v", err)
	}
}
