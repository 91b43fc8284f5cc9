package nft

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
)

func TestSpreadKeepsEveryEndpointEquallyLikely(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, count := range []int{1, maxChoices, maxChoices + 1, 9000, 1 + random.IntN(5000), 1 + random.IntN(5000)} {
		var choices []string
		for i := range count {
			choices = append(choices, fmt.Sprintf("%d : fd00::%x . 80", i, i))
		}
		script := spread(fmt.Sprintf("add rule ip6 t c meta l4proto tcp dnat ip6 addr . port to numgen random mod %d map { %s }\n", count, strings.Join(choices, " , ")))
		chances, unmatched := map[string]float64{}, 1.0
		for line := range strings.Lines(script) {
			_, draw, _ := strings.Cut(line, " mod ")
			modulus, _ := strconv.ParseFloat(strings.Fields(draw)[0], 64)
			listed := strings.Split(randomChoice.FindStringSubmatch(line)[3], " , ")
			for i, choice := range listed {
				target, ok := strings.CutPrefix(choice, fmt.Sprint(i, " : "))
				if !ok || i >= maxChoices {
					t.Fatalf("%d endpoints: the choice %d of a rule is %q", count, i, choice)
				}
				chances[target] += unmatched / modulus
			}
			unmatched *= 1 - float64(len(listed))/modulus
		}
		for target, chance := range chances {
			if len(chances) != count || unmatched != 0 || math.Abs(chance*float64(count)-1) > 1e-9 {
				t.Fatalf("%d endpoints: %s, one of %d, has the chance %g, and %g goes unmatched", count, target, len(chances), chance, unmatched)
			}
		}
	}
}
