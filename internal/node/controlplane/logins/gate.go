// Package logins is the API server's side of the logins that the owner gives to other
// people. Upstream cannot revoke a certificate, accepts a token for ten seconds after
// its end, and lets a watch or an exec go on for as long as its client likes.
package logins

import (
	"bufio"
	"context"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"strings"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/endpoints/handlers/responsewriters"
	"k8s.io/apiserver/pkg/endpoints/responsewriter"
	"k8s.io/apiserver/pkg/server"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"kelp/internal/contract/login"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component/client"
)

// Gate makes the server of c accept logins, and nothing else from the host's other users.
// roles is the server's own informer of ClusterRoles. Call it after all else that adds a handler.
func Gate(c *server.Config, roles cache.SharedInformer, n *plan.Node) error {
	r := &records{
		// With a client of their own, busy logins do not use up the rate of kelp's controllers.
		api:    sync.OnceValues(func() (kubernetes.Interface, error) { return client.New(nodefs.Admin) }),
		caFile: nodefs.CACert, marker: filepath.Join(nodefs.Sockets, login.MarkerName),
	}
	if err := r.follow(roles); err != nil {
		return err
	}
	usual, build := c.Authentication.Authenticator, c.BuildHandlerChainFunc
	c.Authentication.Authenticator = authenticator.RequestFunc(func(req *http.Request) (*authenticator.Response, bool, error) {
		l, ok := req.Context().Value(loginKey{}).(login.Login)
		if !ok {
			return usual.AuthenticateRequest(req)
		}
		return &authenticator.Response{User: &user.DefaultInfo{Name: l.User(), Groups: append(l.UserGroups(), user.AllAuthenticated)}}, true, nil
	})
	c.BuildHandlerChainFunc = func(api http.Handler, c *server.Config) http.Handler {
		return gate(r, n.Addresses.IPv4.OtherUser(), build(api, c))
	}
	return nil
}

// loginKey finds the login.Login in the context of its request.
type loginKey struct{}

// gate stands before next. The host's other users come from the address otherUser.
func gate(r *records, otherUser netip.Addr, next http.Handler) http.Handler {
	otherUsers := otherUser.String() + ":"
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		token, isBearer := strings.CutPrefix(req.Header.Get("Authorization"), "Bearer ")
		name, isLogin := login.NameIn(token)
		if !isBearer || !isLogin {
			if strings.HasPrefix(req.RemoteAddr, otherUsers) {
				refuse(w, apierrors.NewUnauthorized("this cluster is another user's; ask its owner for a login"))
			} else {
				next.ServeHTTP(w, req)
			}
			return
		}
		l, lasts, err := r.find(req.Context(), name, token)
		if err != nil {
			refuse(w, err)
			return
		}
		// This ends watches and logs.
		ctx, cancel := context.WithCancel(context.WithValue(req.Context(), loginKey{}, l))
		defer cancel()
		defer context.AfterFunc(lasts, cancel)()
		stream := &upgradable{ResponseWriter: w}
		defer context.AfterFunc(lasts, stream.cut)()
		next.ServeHTTP(responsewriter.WrapForHTTP1Or2(stream), req.WithContext(ctx))
	})
}

func refuse(w http.ResponseWriter, err error) {
	w.Header().Set("Connection", "close") // As upstream, which gives strangers no lasting HTTP/2 connection.
	status := responsewriters.ErrorToAPIStatus(err)
	responsewriters.WriteRawJSON(int(status.Code), status, w)
}

// upgradable can end an exec, an attach or a port-forward, which ignore their context.
type upgradable struct {
	http.ResponseWriter

	mu    sync.Mutex
	conn  net.Conn
	isCut bool
}

func (u *upgradable) Unwrap() http.ResponseWriter { return u.ResponseWriter }

func (u *upgradable) Hijack() (conn net.Conn, buffer *bufio.ReadWriter, err error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.isCut {
		return nil, nil, apierrors.NewUnauthorized(login.Unknown)
	}
	u.conn, buffer, err = http.NewResponseController(u.ResponseWriter).Hijack()
	return u.conn, buffer, err
}

func (u *upgradable) cut() {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.isCut = true; u.conn != nil {
		u.conn.Close()
	}
}
