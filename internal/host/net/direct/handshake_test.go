package direct

import (
	"bytes"
	"errors"
	"io"
	"net"
	"net/netip"
	"testing"

	"kelp/internal/contract/direct"
	"kelp/internal/contract/member"
)

var (
	callerKey, calledKey = member.NewKey(), member.NewKey()
	testFlow             = direct.Flow{Local: netip.MustParseAddrPort("10.244.0.2:40000"), Peer: netip.MustParseAddrPort("10.244.1.2:80")}
)

func keyOfCaller(direct.Flow) (member.Key, bool) { return callerKey.Public(), true }

type conversation struct {
	io.Reader
	io.Writer
}

// shake runs both parts with these keys, and returns all that the caller said.
func shake(caller, called member.Key) (said []byte, flow direct.Flow, callerErr, calledErr error) {
	near, far := net.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer far.Close()
		var confirm func() error
		if flow, confirm, calledErr = identify(far, called, keyOfCaller); calledErr == nil {
			calledErr = confirm()
		}
	}()
	var record bytes.Buffer
	callerErr = introduce(conversation{near, io.MultiWriter(near, &record)}, caller, calledKey.Public(), testFlow)
	near.Close()
	<-done
	return record.Bytes(), flow, callerErr, calledErr
}

func TestOnlyMembersShakeHands(t *testing.T) {
	said, flow, callerErr, calledErr := shake(callerKey, calledKey)
	if callerErr != nil || calledErr != nil || flow != testFlow {
		t.Fatalf("two members: %v, %v, and the flow %v", callerErr, calledErr, flow)
	}
	if _, _, err := identify(conversation{bytes.NewReader(said), io.Discard}, calledKey, keyOfCaller); !errors.Is(err, errStranger) {
		t.Errorf("a replay: %v", err)
	}
	if _, _, callerErr, calledErr := shake(member.NewKey(), calledKey); callerErr == nil || !errors.Is(calledErr, errStranger) {
		t.Errorf("a stranger calls: %v, %v", callerErr, calledErr)
	}
	pretender := append([]byte(protocol), make([]byte, 48)...)
	if err := introduce(conversation{bytes.NewReader(pretender), io.Discard}, callerKey, calledKey.Public(), testFlow); !errors.Is(err, errStranger) {
		t.Errorf("a stranger answers: %v", err)
	}
	var sent bytes.Buffer
	otherServer := bytes.NewReader([]byte("SSH-2.0-OpenSSH_9.2p1 Debian-2+deb12u3\r\n"))
	if err := introduce(conversation{otherServer, &sent}, callerKey, calledKey.Public(), testFlow); err == nil || sent.Len() > 0 {
		t.Errorf("another kind of server was sent %q: %v", &sent, err)
	}
}

func FuzzStrangersAreRefused(f *testing.F) {
	said, _, _, _ := shake(callerKey, calledKey)
	f.Add(said)
	f.Add([]byte(protocol))
	f.Fuzz(func(t *testing.T, input []byte) {
		if _, _, err := identify(conversation{bytes.NewReader(input), io.Discard}, calledKey, keyOfCaller); err == nil {
			t.Errorf("a caller who says %x is accepted", input)
		}
		if introduce(conversation{bytes.NewReader(input), io.Discard}, callerKey, calledKey.Public(), testFlow) == nil {
			t.Errorf("a host that says %x is accepted", input)
		}
	})
}
