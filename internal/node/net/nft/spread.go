package nft

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// maxChoices keeps one rule well within the smallest usual socket buffer.
const maxChoices = 256

// randomChoice is the rule with which kube-proxy picks one of a Service's endpoints.
var randomChoice = regexp.MustCompile(`^(add rule .* numgen random mod) \d+ (v?map) \{ (.*) \}(.*\n?)$`)

// spread divides each rule that picks among very many endpoints, since no transaction
// could hold it. Each new rule draws among all that are left, and lists only the first
// of those. Any other draw goes on to the next rule, so all are as likely as before.
func spread(script string) string {
	var out strings.Builder
	for line := range strings.Lines(script) {
		var rule []string
		if strings.Count(line, " , ") >= maxChoices {
			rule = randomChoice.FindStringSubmatch(line)
		}
		if rule == nil {
			out.WriteString(line)
			continue
		}
		choices := strings.Split(rule[3], " , ")
		left := len(choices)
		for part := range slices.Chunk(choices, maxChoices) {
			for i, choice := range part {
				_, target, _ := strings.Cut(choice, " : ")
				part[i] = fmt.Sprint(i, " : ", target)
			}
			fmt.Fprintf(&out, "%s %d %s { %s }%s\n", rule[1], left, rule[2], strings.Join(part, " , "), strings.TrimSuffix(rule[4], "\n"))
			left -= len(part)
		}
	}
	return out.String()
}
