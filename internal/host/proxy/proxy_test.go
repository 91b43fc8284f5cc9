package proxy

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
)

func startProxy(t *testing.T) string {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() { ended <- Serve(ctx, []net.Listener{l}) }()
	t.Cleanup(func() {
		if cancel(); !errors.Is(<-ended, context.Canceled) {
			t.Error("the proxy did not end with its context")
		}
	})
	return l.Addr().String()
}

func TestARequestArrivesAsItWasSent(t *testing.T) {
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = fmt.Fprint(w, r.RequestURI, " ", r.Header["X-Forwarded-For"], r.Header["Accept-Encoding"])
	})
	plain, secure := httptest.NewServer(handler), httptest.NewTLSServer(handler)
	defer plain.Close()
	defer secure.Close()
	address := startProxy(t)
	for _, scheme := range []string{"http", "socks5"} {
		for _, server := range []*httptest.Server{plain, secure} {
			transport := secure.Client().Transport.(*http.Transport).Clone()
			transport.Proxy, transport.DisableCompression, transport.DisableKeepAlives = http.ProxyURL(&url.URL{Scheme: scheme, Host: address}), true, true
			request, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, server.URL+"/a%2Fb?x=1;y", nil)
			request.Header.Set("X-Forwarded-For", "192.0.2.1")
			response, err := transport.RoundTrip(request)
			if err != nil {
				t.Fatalf("%s through %s: %v", server.URL, scheme, err)
			}
			body, _ := io.ReadAll(response.Body)
			if response.Body.Close(); string(body) != "/a%2Fb?x=1;y [192.0.2.1] []" {
				t.Errorf("%s through %s got %q", server.URL, scheme, body)
			}
		}
	}
}

// The client sends its data with its request, and closes its half before it has an answer.
func TestATunnelLosesNoByte(t *testing.T) {
	echo, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer echo.Close()
	go func() {
		for conn, err := echo.Accept(); err == nil; conn, err = echo.Accept() {
			all, _ := io.ReadAll(conn)
			_, _ = conn.Write(all)
			conn.Close()
		}
	}()
	port, address := echo.Addr().(*net.TCPAddr).Port, startProxy(t)
	var data strings.Builder
	for i := range 5000 {
		fmt.Fprintln(&data, i)
	}
	for request, answer := range map[string]string{
		"CONNECT " + echo.Addr().String() + " HTTP/1.1\r\nHost: any\r\n\r\n":           "HTTP/1.1 200 Connection established\r\n\r\n",
		string([]byte{5, 1, 0, 5, 1, 0, 1, 127, 0, 0, 1, byte(port >> 8), byte(port)}): "\x05\x00" + string(succeeded.reply()),
	} {
		conn, err := net.Dial("tcp", address)
		if err != nil {
			t.Fatal(err)
		}
		_, _ = io.WriteString(conn, request+data.String())
		_ = conn.(*net.TCPConn).CloseWrite()
		got, err := io.ReadAll(conn)
		if conn.Close(); err != nil || string(got) != answer+data.String() {
			t.Errorf("%q: got %d bytes, which begin %.60q: %v", request, len(got), got, err)
		}
	}
}

type conversation struct {
	io.Reader
	io.Writer
}

var socksRequests = map[string]string{
	"\x05\x01\x00\x05\x01\x00\x03\x03web\x00\x50":                                    "web:80",
	"\x05\x02\x02\x00\x05\x01\x00\x01\x0a\x60\x00\x01\x01\xbb":                       "10.96.0.1:443",
	"\x05\x01\x00\x05\x01\x00\x04\xfd" + strings.Repeat("\x00", 14) + "\x01\x00\x35": "[fd00::1]:53",
	"\x05\x01\x02": "the client insists on a login",
	"\x05\x01\x00\x05\x03\x00\x01\x00\x00\x00\x00": commandNotSupported.Error(),
	"\x05\x01\x00\x05\x01\x00\x09":                 addressNotSupported.Error(),
	"\x05\x01\x00\x05\x01\x00\x03\x03we":           io.ErrUnexpectedEOF.Error(),
}

func TestSOCKSRequests(t *testing.T) {
	for request, want := range socksRequests {
		got, err := readSOCKS(conversation{strings.NewReader(request), io.Discard})
		if err != nil {
			got = err.Error()
		}
		if got != want {
			t.Errorf("%q gives %q, want %q", request, got, want)
		}
	}
}

func FuzzSOCKSRequests(f *testing.F) {
	for request := range socksRequests {
		f.Add([]byte(request))
	}
	f.Fuzz(func(t *testing.T, request []byte) {
		rest := bytes.NewReader(request)
		if _, err := readSOCKS(conversation{rest, io.Discard}); err != nil {
			return
		}
		short := request[:len(request)-rest.Len()-1]
		if address, err := readSOCKS(conversation{bytes.NewReader(short), io.Discard}); err == nil {
			t.Errorf("%q is cut short, and gives %q", short, address)
		}
	})
}
