package replicas

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"kelp/internal/contract/registries"
)

// script answers as the host's name says: with a status and a stamp, after some seconds.
type script struct{}

func (script) RoundTrip(r *http.Request) (*http.Response, error) {
	words := strings.Split(r.URL.Host, "-")
	seconds, _ := strconv.Atoi(words[2])
	select {
	case <-time.After(time.Duration(seconds) * time.Second):
	case <-r.Context().Done():
		return nil, r.Context().Err()
	}
	status, err := strconv.Atoi(words[0])
	if err != nil {
		return nil, errors.New("down")
	}
	return &http.Response{StatusCode: status, Header: http.Header{registries.ChangedHeader: {words[1]}}, Body: io.NopCloser(strings.NewReader(r.URL.Host))}, nil
}

func TestTheNewestAnswerWins(t *testing.T) {
	const tag, blob = "/app/manifests/1", "/app/blobs/sha256:0"
	for _, c := range []struct{ path, hosts, want string }{
		{tag, "200-1-0 200-2-1", "200-2-1"},
		{tag, "200-2-0 200-1-1", "200-2-0"},
		{tag, "200-1-0 404-2-1", "404-2-1"},
		{tag, "404-0-0 200-1-10", "200-1-10"},
		{tag, "down-0-0 503-0-1 404-0-2", "404-0-2"},
		{tag, "200-1-0 200-2-60", "200-1-0"},
		{blob, "404-0-0 down-0-1 200-0-10", "200-0-10"},
		{blob, "200-0-1 200-0-0", "200-0-0"},
	} {
		synctest.Test(t, func(t *testing.T) {
			response, err := Transport{strings.Fields(c.hosts), script{}}.RoundTrip(httptest.NewRequest(http.MethodGet, c.path, nil))
			if err != nil {
				t.Fatal(err)
			}
			defer response.Body.Close()
			if got, _ := io.ReadAll(response.Body); string(got) != c.want {
				t.Errorf("%s from %s: got %s, want %s", c.path, c.hosts, got, c.want)
			}
		})
	}
}
