package idblock

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"kelp/internal/contract/config"
)

func TestCoveringKeepsEachIDInItsPlace(t *testing.T) {
	covered := 0
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		first := 12288 + random.Uint32N(40000)
		b, places := Block{UID: first, GID: first + 7, Size: 128 + random.Uint32N(4000)}, map[uint32]uint32{}
		for range 100 {
			id := random.Uint32N(config.DefaultIDsPerPod)
			wider, ok := b.Covering([]uint32{id, id ^ random.Uint32N(2)})
			if !ok {
				continue
			}
			b, covered = wider, covered+1
			if places[id], ok = b.UIDs().ToNode(id); !ok || len(b.Lacks([]uint32{0, id, Nobody})) > 0 {
				t.Fatalf("seed %d: %+v lacks %d, root or nobody", seed, b, id)
			}
		}
		uids, text := b.UIDs(), 0
		for id, place := range places {
			now, _ := uids.ToNode(id)
			back, _ := uids.ToPod(place)
			if _, twice := uids.ToNode(place); now != place || back != id || place-b.UID >= b.Size || twice {
				t.Fatalf("seed %d: %+v had %d at %d, and has it at %d; a second shift moves it: %v", seed, b, id, place, now, twice)
			}
		}
		for _, l := range uids {
			text += len(fmt.Sprintln(l.ContainerID, l.HostID, l.Size))
		}
		if again := BlockOfMaps(uids, b.GIDs()); text >= 4096 || !slices.Equal(again.UIDs(), uids) || !slices.Equal(again.GIDs(), b.GIDs()) {
			t.Fatalf("seed %d: the maps of %+v take %d bytes, and give %+v", seed, b, text, again)
		}
	}
	if covered < 5000 {
		t.Errorf("only %d IDs were covered", covered)
	}
}
