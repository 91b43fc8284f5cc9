package nft

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
)

func TestHalveKeepsAChainWhole(t *testing.T) {
	for seed := range uint64(200) {
		r := rand.New(rand.NewPCG(seed, 0))
		var s Script
		s.Add("flush map ip t services")
		for i := range 8 + r.IntN(50) {
			s.Add("add chain ip t c%d", i)
			s.Add("flush chain ip t c%d", i)
			s.AddElements("ip t services", []string{fmt.Sprint(i, " : goto c", i)})
			for range r.IntN(8) {
				s.Add("add rule ip t c%d ip saddr { 192.0.2.1, 192.0.2.2 } accept", i)
			}
		}
		script := string(s.text)
		first, second, ok := halve(script)
		if !ok || first+second != script || min(strings.Count(first, "\n"), strings.Count(second, "\n")) < strings.Count(script, "\n")/8 {
			t.Fatalf("seed %d: got %t, %q and %q", seed, ok, first, second)
		}
		for line := range strings.Lines(second) {
			if words := strings.Fields(line); words[1] == "rule" && strings.Contains(first, "flush chain ip t "+words[4]+"\n") {
				t.Fatalf("seed %d: chain %s is left unfinished", seed, words[4])
			}
		}
	}
}

func TestHalveRefuses(t *testing.T) {
	for _, script := range []string{
		"",
		"add table ip t\n",
		"table ip t {\nchain c {\n}\n}\n",
		"add element ip t s {\n1, 2 }\n",
		"define a = 1\nadd rule ip t c mark $a\n",
	} {
		if _, _, ok := halve(script); ok {
			t.Errorf("%q was cut", script)
		}
	}
}
