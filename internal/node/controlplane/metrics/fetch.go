package metrics

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
)

// maxAnswer bounds what a node can make the API server hold. A container takes
// about 2 KiB at most.
const maxAnswer = 8 << 20

// fetchFunc returns a kubelet's resource metrics, as text.
type fetchFunc func(ctx context.Context, node string) ([]byte, error)

// fetchThrough reads kubelets through the node proxy of an API server.
func fetchThrough(server *rest.Config) (fetchFunc, error) {
	server = rest.CopyConfig(server)
	server.Wrap(func(next http.RoundTripper) http.RoundTripper { return limited{next} })
	client, err := kubernetes.NewForConfig(server)
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context, node string) ([]byte, error) {
		text, err := client.CoreV1().RESTClient().Get().Resource("nodes").Name(node).SubResource("proxy").Suffix("metrics", "resource").MaxRetries(0).DoRaw(ctx)
		if _, tooLong := errors.AsType[*http.MaxBytesError](err); tooLong {
			return nil, fmt.Errorf("the kubelet's answer is larger than %d MiB", maxAnswer>>20)
		}
		return text, err
	}, nil
}

// limited cuts answers off below the client, which reads even an error's whole body.
type limited struct{ next http.RoundTripper }

func (l limited) RoundTrip(r *http.Request) (*http.Response, error) {
	response, err := l.next.RoundTrip(r)
	if err == nil {
		response.Body = http.MaxBytesReader(nil, response.Body, maxAnswer)
	}
	return response, err
}
