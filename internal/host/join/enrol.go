package join

import (
	"context"
	"crypto/ecdsa"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	"kelp/internal/contract/member"
	"kelp/internal/contract/pki"
	"kelp/internal/sys/untrusted"
	"kelp/internal/sys/version"
)

// Invitation is a token that its cluster has accepted.
type Invitation struct {
	api   *client
	token Token
}

// ErrRefused means that the cluster has denied a node's request to join.
var ErrRefused = errors.New("the cluster refuses this node")

const anotherToken = "get a new one with kelp token create"

func unknown(t Token) error {
	return fmt.Errorf("the cluster does not know the token %s: it is wrong, or was revoked; %s", t.ID(), anotherToken)
}

// Present checks, and changes nothing, that the token lets this kelp join.
func Present(ctx context.Context, t Token) (Invitation, error) {
	if time.Now().After(t.Expires) {
		return Invitation{}, fmt.Errorf("the token expired at %s; %s", t.Expires.Local().Format(time.DateTime+" MST"), anotherToken)
	}
	api := newClient(t.Servers, t.CA, nil)
	api.bearer = t.Bearer
	var server struct{ GitVersion string }
	switch err := api.call(ctx, http.MethodGet, "/version", nil, &server); {
	case refused(err, http.StatusUnauthorized):
		return Invitation{}, unknown(t)
	case errors.Is(err, errUnreachable):
		return Invitation{}, fmt.Errorf("%w; check that it is up, and that no firewall blocks that TCP port", err)
	case err != nil:
		return Invitation{}, err
	}
	return Invitation{api, t}, member.CheckSkew(untrusted.Text(server.GitVersion), version.Kubernetes, t.ControlPlane)
}

const requestsPath = "/apis/certificates.k8s.io/v1/certificatesigningrequests"

type certificateRequest struct {
	Metadata metadata `json:"metadata"`
	Spec     struct {
		Request    []byte   `json:"request"`
		SignerName string   `json:"signerName"`
		Usages     []string `json:"usages"`
	} `json:"spec"`
	Status struct {
		Conditions  []struct{ Type, Message string }
		Certificate []byte
	} `json:"status,omitzero"`
}

// Enrol makes the node a member, and returns its kubelet's first certificate as
// PEM. It may be repeated with the same key.
func (i Invitation) Enrol(ctx context.Context, name string, key *ecdsa.PrivateKey, a member.Application) ([]byte, error) {
	application, _ := json.Marshal(a)
	r := certificateRequest{Metadata: metadata{GenerateName: "kelp-" + name + "-", Annotations: map[string]string{member.ApplicationAnnotation: string(application)}}}
	r.Spec.SignerName, r.Spec.Usages = "kubernetes.io/kube-apiserver-client-kubelet", []string{"digital signature", "client auth"}
	var err error
	if r.Spec.Request, err = pki.KubeletRequest(name, key); err != nil {
		return nil, err
	}
	if err := i.api.call(ctx, http.MethodPost, requestsPath, r, &r); refused(err, http.StatusUnauthorized) {
		return nil, unknown(i.token)
	} else if err != nil {
		return nil, fmt.Errorf("ask to join: %w", err)
	}
	err = until(ctx, func() (bool, error) {
		err := i.api.call(ctx, http.MethodGet, requestsPath+"/"+r.Metadata.Name, nil, &r)
		for _, c := range r.Status.Conditions {
			if c.Type != "Approved" {
				return false, fmt.Errorf("%w: %s", ErrRefused, untrusted.Text(c.Message))
			}
		}
		return len(r.Status.Certificate) > 0, err
	})
	if refused(err, http.StatusUnauthorized) {
		err = unknown(i.token)
	} else if err != nil && ctx.Err() != nil {
		err = fmt.Errorf("%w while waiting for the cluster to approve the certificate request %s", err, untrusted.Text(r.Metadata.Name))
	}
	return r.Status.Certificate, err
}
