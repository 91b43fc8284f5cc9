package containerd

import (
	"context"
	"io"
	"net"
	"net/url"
	"sync"
	"time"

	"github.com/containerd/log"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/sys/linger"
)

// streamRelay stands before upstream's server of exec and attach, which closes a
// connection while a slow client's last megabytes are still on their way. Only
// from the other end of such a connection can package linger be told of it.
type streamRelay struct {
	mu sync.Mutex
	// listener is made at the first use.
	listener net.Listener
}

// intercept sends the kubelet to the relay.
func (r *streamRelay) intercept(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	answer, err := next(ctx, req)
	if err != nil {
		return nil, err
	}
	switch answer := answer.(type) {
	case *cri.ExecResponse:
		answer.Url, err = r.redirect(answer.Url)
	case *cri.AttachResponse:
		answer.Url, err = r.redirect(answer.Url)
	}
	return answer, err
}

func (r *streamRelay) redirect(upstream string) (string, error) {
	u, err := url.Parse(upstream)
	if err != nil {
		return "", err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.listener == nil {
		if r.listener, err = net.Listen("tcp", "127.0.0.1:0"); err != nil {
			return "", err
		}
		go serveStreams(r.listener, u.Host)
	}
	u.Host = r.listener.Addr().String()
	return u.String(), nil
}

func serveStreams(listener net.Listener, upstream string) {
	for {
		client, err := listener.Accept()
		if err != nil {
			log.L.WithError(err).Error("accept a connection for exec or attach")
			time.Sleep(time.Second)
			continue
		}
		go relayStream(client.(*net.TCPConn), upstream)
	}
}

func relayStream(client *net.TCPConn, upstream string) {
	defer client.Close()
	conn, err := net.Dial("tcp", upstream)
	if err != nil {
		log.L.WithError(err).Error("reach the server of exec and attach")
		return
	}
	server := conn.(*net.TCPConn)
	defer server.Close()
	// The server accepts it in a moment, and can do nothing else before it has the request.
	for pause := 50 * time.Microsecond; !linger.Hold(server.RemoteAddr().String(), server.LocalAddr().String()); pause *= 2 {
		if time.Sleep(pause); pause > 10*time.Second {
			log.L.Error("the server of exec and attach does not accept a connection")
			return
		}
	}
	// Without splice, which would take two of the user's pipes for each stream.
	pass := func(from, to *net.TCPConn) {
		if _, err := io.Copy(struct{ io.Writer }{to}, struct{ io.Reader }{from}); err != nil || to.CloseWrite() != nil {
			from.Close()
			to.Close()
		}
	}
	var both sync.WaitGroup
	both.Go(func() { pass(server, client) })
	pass(client, server)
	both.Wait()
}
