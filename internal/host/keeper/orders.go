package keeper

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"golang.org/x/crypto/nacl/box"

	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/netns"
	"kelp/internal/sys/untrusted"
	"kelp/internal/sys/wire"
)

// Keepers pass orders to each other through the mesh, sealed with their mesh keys.
// Those never enter a node and are each node's own, so the keys that a rotation
// replaces can neither open an order nor forge one.

const (
	// orderDialTime allows for a few handshakes of the mesh, which are 5 s apart.
	orderDialTime = 20 * time.Second
	orderReadTime = 30 * time.Second
)

var (
	sealedFormat = wire.Format[[]byte]{MaxBytes: 256 << 10}
	sealedCall   = wire.Call[[]byte, []byte]{Request: sealedFormat, Reply: sealedFormat}
)

type sentOrder struct {
	Order *Order `json:"order"`
	// Challenge comes back as Answers, so that no earlier answer passes for this one.
	Challenge string `json:"challenge"`
}

type sentAnswer struct {
	Answers string    `json:"answers"`
	Status  KeyStatus `json:"status"`
	Error   string    `json:"error,omitempty"`
}

func seal(message any, own, peer member.Key) []byte {
	var nonce [24]byte
	_, _ = rand.Read(nonce[:])
	text, _ := json.Marshal(message)
	return box.Seal(nonce[:], text, &nonce, (*[32]byte)(&peer), (*[32]byte)(&own))
}

func unseal(sealed []byte, own, peer member.Key, message any) error {
	var nonce [24]byte
	text, ok := box.Open(nil, sealed[copy(nonce[:], sealed):], &nonce, (*[32]byte)(&peer), (*[32]byte)(&own))
	if !ok {
		return errors.New("the message was not sealed with that node's key")
	}
	return json.Unmarshal(text, message)
}

func networkOf(pid int) string { return fmt.Sprintf("/proc/%d/ns/net", pid) }

// takeOrders listens in the node's network until ctx ends, if there can be other nodes.
func (k *keeper) takeOrders(ctx context.Context, pid int) error {
	if k.launch.Mesh == nil {
		return nil
	}
	var listener *net.TCPListener
	if err := netns.Do(networkOf(pid), func() (err error) {
		listener, err = net.ListenTCP("tcp4", &net.TCPAddr{Port: nodefs.KeeperPort})
		return err
	}); err != nil {
		return fmt.Errorf("listen for the other nodes' keepers: %w", err)
	}
	context.AfterFunc(ctx, func() { listener.Close() })
	go func() {
		for ctx.Err() == nil {
			conn, err := listener.AcceptTCP()
			if err != nil {
				time.Sleep(time.Second)
			} else if sender, ok := k.controlPlaneAt(conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr()); ok {
				go answerOrder(conn, k.launch.Mesh.PrivateKey, sender.MeshKey, k.obey)
			} else {
				conn.Close()
			}
		}
	}()
	return nil
}

func (k *keeper) controlPlaneAt(address netip.Addr) (member.Member, bool) {
	members, _ := k.launch.Mesh.Peers.Load()
	i := slices.IndexFunc(members, func(m member.Member) bool {
		return m.ControlPlane() && m.Index != k.launch.Plan.Index && k.launch.Plan.Addresses.IPv4.Node(m.Index) == address.Unmap()
	})
	if i < 0 {
		return member.Member{}, false
	}
	return members[i], true
}

func answerOrder(conn net.Conn, own, sender member.Key, obey func(Order) (KeyStatus, error)) {
	defer conn.Close()
	_ = conn.SetReadDeadline(time.Now().Add(orderReadTime))
	// The sender notices a failure by the missing answer.
	_ = sealedCall.Answer(conn, func(sealed []byte) ([]byte, error) {
		var sent sentOrder
		if err := unseal(sealed, own, sender, &sent); err != nil || sent.Order == nil {
			return nil, errors.New("it is no order")
		}
		status, err := obey(*sent.Order)
		answer := sentAnswer{Answers: sent.Challenge, Status: status}
		if err != nil {
			answer.Error = err.Error()
		}
		return seal(answer, own, sender), nil
	})
}

// passOrder has the member to carry out o, or this node if to is nil.
func (k *keeper) passOrder(to *member.Member, o Order) (KeyStatus, error) {
	if to == nil {
		return k.obey(o)
	} else if k.launch.Mesh == nil {
		return KeyStatus{}, errors.New("it cannot be reached, since the cluster was started with no address for other nodes")
	}
	node, err := k.booted()
	if err != nil {
		return KeyStatus{}, err
	}
	// A stage may take long, so only these probes show that the other node has died.
	dialer := net.Dialer{Timeout: orderDialTime, KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 5 * time.Second, Count: 6}}
	var conn net.Conn
	err = netns.Do(networkOf(node.PID()), func() (err error) {
		conn, err = dialer.DialContext(k.stop.running, "tcp4", netip.AddrPortFrom(k.launch.Plan.Addresses.IPv4.Node(to.Index), nodefs.KeeperPort).String())
		return err
	})
	if errors.Is(err, syscall.ECONNREFUSED) {
		return KeyStatus{}, errors.New("it runs an older kelp, which must be upgraded first")
	} else if err != nil {
		return KeyStatus{}, errors.New("it is down, or cannot be reached")
	}
	return sendOrder(k.stop.running, conn, k.launch.Mesh.PrivateKey, to.MeshKey, o)
}

func sendOrder(ctx context.Context, conn net.Conn, own, peer member.Key, o Order) (KeyStatus, error) {
	sent := sentOrder{&o, rand.Text()}
	sealed, err := sealedCall.Do(ctx, conn, seal(sent, own, peer))
	if err != nil {
		return KeyStatus{}, errors.New("it did not answer: it has stopped, or does not know this node as one of the control plane")
	}
	var answer sentAnswer
	if err := unseal(sealed, own, peer, &answer); err != nil || answer.Answers != sent.Challenge {
		return KeyStatus{}, errors.New("the answer is not from that node")
	} else if answer.Error != "" {
		return KeyStatus{}, errors.New(untrusted.Text(answer.Error))
	}
	for i, note := range answer.Status.Notes {
		answer.Status.Notes[i] = untrusted.Text(note)
	}
	return answer.Status, nil
}
