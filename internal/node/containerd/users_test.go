package containerd

import (
	"testing"

	"github.com/containerd/plugin"

	"kelp/internal/contract/plan"
)

func TestOnlyPluginsThatExistCanBeWrapped(t *testing.T) {
	refusal := func(wrapping func()) (cause any) {
		defer func() { cause = recover() }()
		wrapping()
		return nil
	}
	for snapshotter := range otherSnapshotter {
		if cause := refusal(func() {
			newStore(&plan.Node{Snapshotter: snapshotter})
			fitForPodUsers(nil, snapshotter)
			sweepNetns()
		}); cause != nil {
			t.Error(cause)
		}
	}
	if refusal(func() { wrap("renamed", func(*plugin.InitContext, any) (any, error) { return nil, nil }) }) == nil {
		t.Error("a plugin that does not exist passes for wrapped")
	}
}
