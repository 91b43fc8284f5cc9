package mesh

import (
	"testing"
	"time"

	"golang.zx2c4.com/wireguard/device"

	"kelp/internal/host/net/transit"
)

// fakeCores has four cores, and sends each number of processors that it sets.
func fakeCores(load func() float64) (*cores, chan int) {
	used := make(chan int, 10)
	return newCores(4, func(n int) int { used <- n; return 0 }, load), used
}

func TestCoresFollowTheLoad(t *testing.T) {
	loads := make(chan float64, 10)
	c, used := fakeCores(func() float64 { return <-loads })
	now := time.Now().Add(-time.Hour)
	loads <- fullLoad / 2
	if c.judge(now); len(used) != 0 || c.timer != nil {
		t.Fatal("a light load got more processors, or a timer")
	}
	loads <- 1
	if c.judge(now.Add(loadPeriod)); <-used != 4 {
		t.Fatal("a full core did not get all")
	}
	// From here on, no traffic calls.
	loads <- 3
	loads <- 0
	if n := <-used; n != 1 || len(loads) != 0 {
		t.Fatalf("got %d processors, with %d loads to go", n, len(loads))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.timer.Stop() {
		t.Error("a timer runs at idle")
	}
}

func TestBacklogIsBounded(t *testing.T) {
	c, used := fakeCores(func() float64 { return 1 })
	c.judge(time.Now())
	<-used
	// WireGuard passes nothing on.
	given := 0
	for ; c.many.Load() && given <= 2*maxBacklog; c.out.await() {
		c.out.add(batchWeight, false)
		given += batchWeight
	}
	if given != maxBacklog || c.out.held.Load() != 0 {
		t.Errorf("it was given a weight of %d on many processors, and holds %d; want %d and 0", given, c.out.held.Load(), maxBacklog)
	}
}

func TestPacketAndMessageWeighTheSame(t *testing.T) {
	message := make([]byte, device.MaxMessageSize)
	message[0] = device.MessageTransportType
	for size := 1; size <= transit.MeshMTU; size++ {
		padded := min((size+device.PaddingMultiple-1)&^(device.PaddingMultiple-1), transit.MeshMTU)
		if got := weightOf([][]byte{message[:device.MessageTransportSize+padded]}); got != weight(size) {
			t.Fatalf("%d bytes weigh %d, and as a message %d", size, weight(size), got)
		}
	}
}
