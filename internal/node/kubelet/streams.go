package kubelet

import (
	"net/http"

	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/kubernetes/pkg/kubelet"
	"k8s.io/kubernetes/pkg/kubelet/server"
	"k8s.io/kubernetes/pkg/volume"

	"kelp/internal/sys/linger"
)

// finishStreams keeps the kubelet's close of an exec or attach from cutting off a slow
// client. The authenticator is the one part of its server that sees each request.
func finishStreams(deps *kubelet.Dependencies) {
	whenMade(deps, func(volume.VolumeHost) { deps.Auth = lingering{deps.Auth} })
}

type lingering struct{ server.AuthInterface }

func (l lingering) AuthenticateRequest(r *http.Request) (*authenticator.Response, bool, error) {
	who, known, err := l.AuthInterface.AuthenticateRequest(r)
	if known {
		linger.Upgrade(r)
	}
	return who, known, err
}
