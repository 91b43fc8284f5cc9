package join

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"kelp/internal/contract/member"
	"kelp/internal/contract/pki"
)

// Admin keeps a cluster's tokens, which are upstream's bootstrap token Secrets.
type Admin struct {
	api *client
	ca  []byte
}

// NewAdmin acts as the administrator at one server.
func NewAdmin(server netip.AddrPort, c pki.Credentials) (*Admin, error) {
	cert, err := tls.X509KeyPair(c.Cert, c.Key)
	ca, _ := pem.Decode(c.CA)
	if err != nil || ca == nil {
		return nil, errors.New("the administrator's credentials are damaged; restart the cluster")
	}
	return &Admin{newClient([]netip.AddrPort{server}, ca.Bytes, &cert), ca.Bytes}, nil
}

const (
	secretsPath  = "/api/v1/namespaces/kube-system/secrets"
	secretPrefix = "bootstrap-token-"
	secretType   = "bootstrap.kubernetes.io/token"
)

type secret struct {
	Metadata metadata          `json:"metadata"`
	Type     string            `json:"type"`
	Data     map[string][]byte `json:"data"`
}

// CreateToken makes a token, and returns once it works. The token names first,
// and then the other control-plane nodes.
func (a *Admin) CreateToken(ctx context.Context, first netip.AddrPort, life time.Duration, controlPlane bool) (Token, error) {
	members, err := a.Members(ctx)
	if err != nil {
		return Token{}, err
	}
	id, hidden := strings.ToLower(rand.Text()[:6]), strings.ToLower(rand.Text()[:16])
	t := Token{
		Servers: Servers(members, first), CA: a.ca, Bearer: id + "." + hidden,
		Expires: time.Now().Add(life).UTC().Truncate(time.Second), ControlPlane: controlPlane,
	}
	group := member.WorkerTokens
	if controlPlane {
		group = member.ControlPlaneTokens
	}
	err = a.api.call(ctx, http.MethodPost, secretsPath, secret{Metadata: metadata{Name: secretPrefix + id}, Type: secretType, Data: map[string][]byte{
		"token-id": []byte(id), "token-secret": []byte(hidden), "expiration": []byte(t.Expires.Format(time.RFC3339)),
		"usage-bootstrap-authentication": []byte("true"), "auth-extra-groups": []byte(group),
	}}, nil)
	if err != nil {
		return Token{}, fmt.Errorf("store the token: %w", err)
	}
	return t, a.awaitToken(ctx, t)
}

// awaitToken waits for the server's cache of tokens to catch up.
func (a *Admin) awaitToken(ctx context.Context, t Token) error {
	bearer := newClient(a.api.servers, a.ca, nil)
	bearer.bearer = t.Bearer
	ctx, cancel := context.WithTimeoutCause(ctx, answerTime, fmt.Errorf("the API server does not accept the new token %s; apiServer.flags must leave enable-bootstrap-token-auth on", t.ID()))
	defer cancel()
	return until(ctx, func() (bool, error) {
		err := bearer.call(ctx, http.MethodGet, "/version", nil, nil)
		if refused(err, http.StatusUnauthorized) {
			return time.Now().After(t.Expires), nil
		}
		return true, err
	})
}

// Servers lists where the control-plane nodes among members are joined, after first.
func Servers(members []member.Member, first ...netip.AddrPort) []netip.AddrPort {
	servers := slices.Clone(first)
	for _, m := range members {
		if m.ControlPlane() && !slices.Contains(servers, m.API) {
			servers = append(servers, m.API)
		}
	}
	return servers[:min(len(servers), maxServers)]
}

// Members lists the cluster's members.
func (a *Admin) Members(ctx context.Context) ([]member.Member, error) {
	var nodes struct{ Items []struct{ Metadata metadata } }
	err := a.api.call(ctx, http.MethodGet, "/api/v1/nodes", nil, &nodes)
	var members []member.Member
	for _, node := range nodes.Items {
		if m, ok := member.FromNode(node.Metadata.Name, node.Metadata.Annotations); ok {
			members = append(members, m)
		}
	}
	return members, err
}

// ReplaceKey makes the cluster know m by its present key. Without a Node of that
// name it does nothing.
func (a *Admin) ReplaceKey(ctx context.Context, m member.Member) error {
	patch := map[string]metadata{"metadata": {Annotations: map[string]string{
		member.IdentityAnnotation: m.Identity, member.MeshKeyAnnotation: m.MeshKey.String(),
	}}}
	if err := a.api.call(ctx, http.MethodPatch, "/api/v1/nodes/"+m.Name, patch, nil); !refused(err, http.StatusNotFound) {
		return err
	}
	return nil
}

// DeleteNode removes a Node, if there is one of that name.
func (a *Admin) DeleteNode(ctx context.Context, name string) error {
	if err := a.api.call(ctx, http.MethodDelete, "/api/v1/nodes/"+name, nil, nil); !refused(err, http.StatusNotFound) {
		return err
	}
	return nil
}

// TokenInfo is all of a token that is no secret.
type TokenInfo struct {
	ID string `json:"id"`
	// Role is "worker" or "control-plane".
	Role    string    `json:"role"`
	Created time.Time `json:"created"`
	Expires time.Time `json:"expires,omitzero"`
}

var idShape = regexp.MustCompile(`^[a-z0-9]{6}$`)

// Tokens lists kelp's tokens that have not expired, oldest first.
func (a *Admin) Tokens(ctx context.Context) ([]TokenInfo, error) {
	var secrets struct{ Items []secret }
	err := a.api.call(ctx, http.MethodGet, secretsPath+"?fieldSelector="+url.QueryEscape("type="+secretType), nil, &secrets)
	tokens := []TokenInfo{}
	for _, s := range secrets.Items {
		t := TokenInfo{ID: strings.TrimPrefix(s.Metadata.Name, secretPrefix), Created: s.Metadata.CreationTimestamp}
		t.Expires, _ = time.Parse(time.RFC3339, string(s.Data["expiration"]))
		switch groups := strings.Split(string(s.Data["auth-extra-groups"]), ","); {
		case slices.Contains(groups, member.ControlPlaneTokens):
			t.Role = "control-plane"
		case slices.Contains(groups, member.WorkerTokens):
			t.Role = "worker"
		}
		if t.Role != "" && idShape.MatchString(t.ID) && (t.Expires.IsZero() || time.Now().Before(t.Expires)) {
			tokens = append(tokens, t)
		}
	}
	slices.SortStableFunc(tokens, func(a, b TokenInfo) int { return a.Created.Compare(b.Created) })
	return tokens, err
}

// Revoke deletes a token. The nodes that joined with it stay.
func (a *Admin) Revoke(ctx context.Context, id string) error {
	if !idShape.MatchString(id) {
		return errors.New("a token's ID is six letters and digits, as kelp token list shows")
	}
	err := a.api.call(ctx, http.MethodDelete, secretsPath+"/"+secretPrefix+id, nil, nil)
	if refused(err, http.StatusNotFound) {
		return fmt.Errorf("there is no token %s; kelp token list shows those there are", id)
	}
	return err
}
