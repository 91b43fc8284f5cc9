package podusers

import (
	"testing"

	"github.com/containerd/containerd/v2/core/sandbox"
	"github.com/containerd/typeurl/v2"
	"google.golang.org/protobuf/types/known/anypb"
)

func TestARecordOfAnotherShapeIsNotOneWithNoNamespace(t *testing.T) {
	read := func(key, record string) (string, error) {
		return NetnsOf(sandbox.Sandbox{Extensions: map[string]typeurl.Any{key: &anypb.Any{Value: []byte(record)}}})
	}
	for _, want := range []string{"", "/var/run/netns/cni-1"} {
		if got, err := read("metadata", `{"Metadata": {"NetNSPath": "`+want+`"}}`); got != want || err != nil {
			t.Errorf("got %q, %v; want %q", got, err, want)
		}
	}
	for key, record := range map[string]string{"metadata": `{"Metadata": {"Network": "/a"}}`, "renamed": `{"Metadata": {"NetNSPath": "/a"}}`} {
		if got, err := read(key, record); err == nil {
			t.Errorf("the extension %s with %s gives %q", key, record, got)
		}
	}
}
