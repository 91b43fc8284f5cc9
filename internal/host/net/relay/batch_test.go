package relay

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"kelp/internal/host/net/poll"
	"kelp/internal/host/net/sock"
)

// Whichever datagrams travel as one packet, the receiver gets what was sent.
func TestBatchKeepsDatagramsApart(t *testing.T) {
	listen := func() int {
		fd, err := UDP(sock.Destinations).Listen(netip.MustParseAddrPort("127.0.0.1:0"))
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { unix.Close(fd) })
		return fd
	}
	await := func(b *Batch, fd int) int {
		for {
			if n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 60_000); n == 0 && err == nil {
				t.Fatal("a datagram was lost")
			}
			if n, _ := b.Read(fd); n > 0 {
				return n
			}
		}
	}
	sender, middle, receiver := listen(), listen(), listen()
	out := &Outlet{FD: middle, From: netip.MustParseAddr("127.0.0.7"), To: sock.Local(receiver)}
	relayed, arrived, joined := NewBatch(new(poll.Loop)), NewBatch(new(poll.Loop)), false
	random, sizes := rand.New(rand.NewPCG(3, 4)), []int{0, 1, 64, 1100, maxSegment, maxSegment + 1}
	for range 100 {
		var sent [][]byte
		for size, count := sizes[random.IntN(len(sizes))], 1+random.IntN(BatchSize); len(sent) < count; {
			if random.IntN(20) == 0 {
				size = sizes[random.IntN(len(sizes))]
			}
			sent = append(sent, bytes.Repeat([]byte{byte(len(sent))}, size))
			to := &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: int(sock.Local(middle).Port())}
			if err := unix.Sendto(sender, sent[len(sent)-1], 0, to); err != nil {
				t.Fatal(err)
			}
		}
		for left := len(sent); left > 0; {
			n := await(relayed, middle)
			joined = joined || len(relayed.pack(out, 0, n)) < n
			if err := relayed.Write(out, 0, n); err != nil {
				t.Fatal(err)
			}
			left -= n
		}
		for len(sent) > 0 {
			for i := range await(arrived, receiver) {
				if !bytes.Equal(arrived.Data(i), sent[0]) || arrived.Source(i).Addr() != out.From || arrived.Destination(i) != out.To {
					t.Fatalf("got %d bytes from %s, want %d from %s", len(arrived.Data(i)), arrived.Source(i), len(sent[0]), out.From)
				}
				sent = sent[1:]
			}
		}
	}
	if !joined || out.single {
		t.Error("no datagrams travelled as one packet")
	}
}
