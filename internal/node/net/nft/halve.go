package nft

import (
	"slices"
	"strings"
)

var verbs = []string{"add", "create", "insert", "replace", "flush", "delete", "destroy", "reset"}

// halve cuts a script near its middle. Packets see the state between the
// halves, so it cuts where the fewest chains and sets have been emptied and not
// yet filled again. It reports false unless each line is a command by itself.
func halve(script string) (first, second string, ok bool) {
	lines := slices.Collect(strings.Lines(script))
	// change[i] is how many more objects are unfinished before line i than before line i-1.
	change := make([]int, len(lines)+1)
	// since holds the latest line that emptied or filled an emptied object.
	since := map[[3]string]int{}
	for i, line := range lines {
		words := strings.Fields(line)
		if len(words) == 0 || strings.HasPrefix(words[0], "#") {
			continue
		}
		if !slices.Contains(verbs, words[0]) || strings.Count(line, "{") != strings.Count(line, "}") {
			return "", "", false
		}
		if len(words) < 5 {
			continue
		}
		object := [3]string(words[2:5])
		last, emptied := since[object]
		if emptied && (words[1] == "rule" || words[1] == "element") {
			change[last+1]++
			change[i+1]--
			since[object] = i
		} else if words[0] == "flush" {
			since[object] = i
		}
	}
	if len(lines) < 2 {
		return "", "", false
	}
	var best []int
	for cut, unfinished := 1, 0; cut < len(lines); cut++ {
		unfinished += change[cut]
		// A cut near either end would make little headway.
		if side := min(cut, len(lines)-cut); side >= len(lines)/8 {
			if score := []int{unfinished, -side, cut}; best == nil || slices.Compare(score, best) < 0 {
				best = score
			}
		}
	}
	return strings.Join(lines[:best[2]], ""), strings.Join(lines[best[2]:], ""), true
}
