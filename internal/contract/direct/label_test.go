package direct

import (
	"math/rand/v2"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"
)

func TestALabelReadsAsItWasWritten(t *testing.T) {
	random := rand.NewChaCha8([32]byte{})
	for i := range 300 {
		var bytes [16]byte
		_, _ = random.Read(bytes[:])
		v4 := netip.AddrFrom4([4]byte(bytes[:]))
		peer := []netip.Addr{v4, netip.AddrFrom16(v4.As16()), netip.AddrFrom16(bytes)}[i%3]
		want := Label{Kind(1 + i%3), uint16(random.Uint64()), netip.AddrPortFrom(peer, uint16(random.Uint64()))}
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
		if err != nil {
			t.Fatal(err)
		} else if _, ok := LabelOf(fd); ok {
			t.Fatal("a new socket has a label")
		} else if err := want.Put(fd); err != nil {
			t.Fatal(err)
		} else if got, ok := LabelOf(fd); !ok || got != want {
			t.Fatalf("got %v, want %v", got, want)
		}
		unix.Close(fd)
	}
}
