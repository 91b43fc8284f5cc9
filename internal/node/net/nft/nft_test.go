package nft

import (
	"io"
	"os"
	"strings"
	"testing"
)

// Feed knows such a script only by what the real nft says of it.
func TestAScriptThatIsTooLongForTheSocketIsSentInParts(t *testing.T) {
	t.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin:/sbin")
	// Each call has a network namespace of its own, so no line needs another.
	command, script := []string{"unshare", "-Urn", "nft", "-f", "-"}, "add table inet "+strings.Repeat("t", 200)+"\n"
	if err := run(t.Context(), command, script, io.Discard); err != nil {
		t.Skipf("it needs nft and a user namespace: %v", err)
	}
	for script = strings.Repeat(script, 2048); run(t.Context(), command, script, io.Discard) == nil; script += script {
		if len(script) > 256<<20 {
			t.Skip("net.core.wmem_max is too large to pass")
		}
	}
	if err := Feed(t.Context(), command, script, io.Discard); err != nil {
		t.Errorf("%d bytes: %.500v", len(script), err)
	}
}
