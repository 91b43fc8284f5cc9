package linger

import (
	"io"
	"net"
	"testing"
	"time"
)

// received returns how much of what a server wrote before its close reaches a client that pings first.
func received(t *testing.T, hold bool) (got, sent int64) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	client, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	server, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	for i := 0; hold && i < 2; i++ {
		if !Hold(server.LocalAddr().String(), server.RemoteAddr().String()) {
			t.Fatal("the connection was not found")
		}
	}
	// It writes until both sides' buffers are full.
	_ = server.SetWriteDeadline(time.Now().Add(time.Second))
	n, _ := server.Write(make([]byte, 256<<20))
	server.Close()
	_, _ = client.Write([]byte("ping"))
	got, _ = io.Copy(io.Discard, client)
	return got, int64(n)
}

func TestAHeldConnectionDeliversAllAndThenEnds(t *testing.T) {
	if got, sent := received(t, false); got >= sent {
		t.Fatalf("a plain close delivered all %d bytes, so this test shows nothing", sent)
	}
	if got, sent := received(t, true); got != sent {
		t.Errorf("got %d of %d bytes", got, sent)
	}
	if Hold("127.0.0.1:1", "127.0.0.1:2") {
		t.Error("found a connection that does not exist")
	}
}
