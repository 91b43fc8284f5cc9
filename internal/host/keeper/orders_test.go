package keeper

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"net"
	"testing"

	"kelp/internal/contract/member"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/rotation"
)

func TestOnlyTheNamedNodesReadAndWriteOrders(t *testing.T) {
	sender, receiver, other := member.NewKey(), member.NewKey(), member.NewKey()
	secret := []byte("a new key, which nobody else may see")
	order := Order{Stage: rotation.Trust, Keys: pki.Files{"key": secret}}
	for _, c := range []struct {
		name     string
		from, at member.Key
		obeyed   bool
	}{
		{"between the two", sender, receiver, true},
		{"from another", other, receiver, false},
		{"at another", sender, other, false},
	} {
		near, far := net.Pipe()
		obeyed := false
		go answerOrder(far, c.at, sender.Public(), func(o Order) (KeyStatus, error) {
			obeyed = bytes.Equal(o.Keys["key"], secret)
			return KeyStatus{Authority: "new"}, nil
		})
		status, err := sendOrder(t.Context(), near, c.from, receiver.Public(), order)
		if obeyed != c.obeyed || (err == nil && status.Authority == "new") != c.obeyed {
			t.Errorf("%s: obeyed is %t, with %v", c.name, obeyed, err)
		}
	}
	if bytes.Contains(seal(order, sender, receiver.Public()), base64.StdEncoding.AppendEncode(nil, secret)) {
		t.Error("a sealed order shows its keys")
	}
	if unseal(nil, receiver, sender.Public(), new(json.RawMessage)) == nil {
		t.Error("nothing passes for a message")
	}
}

func TestAnEarlierAnswerOrAnEchoIsRefused(t *testing.T) {
	sender, receiver := member.NewKey(), member.NewKey()
	earlier := seal(sentAnswer{Answers: "earlier"}, receiver, sender.Public())
	for _, answer := range []func([]byte) ([]byte, error){
		func([]byte) ([]byte, error) { return earlier, nil },
		func(order []byte) ([]byte, error) { return order, nil },
	} {
		near, far := net.Pipe()
		go func() { _ = sealedCall.Answer(far, answer) }()
		if _, err := sendOrder(t.Context(), near, sender, receiver.Public(), Order{}); err == nil {
			t.Error("it passed for the node's answer")
		}
	}
}
