package join

import (
	"context"
	"crypto/ecdsa"
	"errors"
	"net/http"
	"net/netip"

	"kelp/internal/contract/member"
	"kelp/internal/contract/pki"
)

// Member is a node's own connection to the control plane.
type Member struct{ api *client }

// NewMember acts as the node with this key, in the cluster of the authority ca.
func NewMember(servers []netip.AddrPort, ca []byte, key *ecdsa.PrivateKey) (Member, error) {
	cert, err := pki.Proof(key)
	return Member{newClient(servers, ca, cert)}, err
}

func (m Member) ask(ctx context.Context, path string, out any) error {
	err := m.api.call(ctx, http.MethodPost, path, nil, out)
	if refused(err, http.StatusUnauthorized) {
		return member.ErrNoMember
	}
	return err
}

// Welcome asks about the cluster.
func (m Member) Welcome(ctx context.Context) (w member.Welcome, err error) {
	if err := m.ask(ctx, member.PathWelcome, &w); err != nil {
		return w, err
	}
	if !w.Addresses.Complete() || w.Self.Index < 0 || w.Self.Index >= w.Addresses.MaxNodes() {
		return w, errors.New("the cluster's answer lacks addresses for this node")
	}
	return w, nil
}

// AwaitWelcome is Welcome for a node that has just enrolled, which the server's
// cache may lack for a moment.
func (m Member) AwaitWelcome(ctx context.Context) (w member.Welcome, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, answerTime, member.ErrNoMember)
	defer cancel()
	err = until(ctx, func() (bool, error) {
		if w, err = m.Welcome(ctx); errors.Is(err, member.ErrNoMember) {
			return false, nil
		}
		return true, err
	})
	return w, err
}

// Credentials asks for new certificates, or as a control-plane node for the
// cluster's keys.
func (m Member) Credentials(ctx context.Context) (files pki.Files, err error) {
	err = m.ask(ctx, member.PathCredentials, &files)
	return files, err
}

// Leave ends the membership.
func (m Member) Leave(ctx context.Context) error { return m.ask(ctx, member.PathLeave, nil) }
