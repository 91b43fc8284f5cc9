//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"sync"
	"testing"
)

// lastWords holds, for each top-level test, its latest command or complaint up
// to its first failure.
var lastWords sync.Map

func topLevel(t *testing.T) string {
	name, _, _ := strings.Cut(t.Name(), "/")
	return name
}

func remember(t *testing.T, words string) {
	if !t.Failed() {
		lastWords.Store(topLevel(t), words)
	}
}

// fatalf is t.Fatalf with a message that the report repeats.
func fatalf(t *testing.T, format string, args ...any) {
	t.Helper()
	message := fmt.Sprintf(format, args...)
	remember(t, message)
	t.Fatal(message)
}

func (s terminal) reportOnFailure() {
	s.t.Cleanup(func() {
		if s.t.Failed() {
			s.report()
		}
	})
}

// unreadyPods is a jq program that prints a line for each pod that is not ready.
const unreadyPods = `[.items[] | select(.status.phase != "Succeeded" and all(.status.conditions[]?; .type != "Ready" or .status != "True"))][:5][]
	| ["pod", .metadata.name, "is not ready:", .status.phase, .status.reason, .status.message,
		(.status.conditions[]? | select(.type == "PodScheduled") | .message),
		(.status | .initContainerStatuses[]?, .containerStatuses[]? | select(.ready | not)
			| "[" + .name + "]", ((.state, .lastState)[] | .reason, .exitCode, .message))]
	| map(values | tostring) | join(" ") | gsub("\n"; " ") | .[:500]`

// report logs what one would look at first after a failure. It ends with the
// cause, for those who see only the last lines.
func (s terminal) report() {
	words, _ := lastWords.Load(topLevel(s.t))
	s.t.Log(s.try(`set +e; exec 2>&1
		timeout 30 kelp status
		kubectl --request-timeout 20s get pods -o wide
		kubectl --request-timeout 20s get events --sort-by .lastTimestamp | tail -n 25
		for component in keeper agent init containerd control-plane node; do
			echo "--- kelp logs $component"
			timeout 30 kelp logs $component --tail 15 | cut -c -400
		done
		echo '--- the last warnings'
		kubectl --request-timeout 20s get events --field-selector type=Warning --sort-by .lastTimestamp --no-headers | tail -n 3 | cut -c -400
		printf -- '--- the failure, or the last command before it\n%s\n' "$1"
		kubectl --request-timeout 20s get pods -o json 2>/dev/null | jq -r "$2"`, abridge(fmt.Sprint(words)), unreadyPods).stdout)
}

// abridge keeps the start and the end of a message.
func abridge(message string) string {
	const head, tail = 2, 5
	lines := strings.Split(strings.ReplaceAll(message, "\x00", ""), "\n")
	if len(lines) > head+tail {
		lines = append(append(lines[:head:head], "..."), lines[len(lines)-tail:]...)
	}
	for i, line := range lines {
		lines[i] = fmt.Sprintf("%.400s", line)
	}
	return strings.Join(lines, "\n")
}
