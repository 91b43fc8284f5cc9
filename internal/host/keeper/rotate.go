package keeper

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"kelp/internal/contract/config"
	"kelp/internal/contract/member"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/rotation"
	"kelp/internal/sys/health"
)

// Order takes a node through one stage of a rotation. It may be repeated. With no
// stage, it only asks how far the node has come.
type Order struct {
	Stage rotation.Stage `json:"stage,omitempty"`
	// From and To are those of rotation.Progress.
	From string `json:"from,omitempty"`
	To   string `json:"to,omitempty"`
	// Keys come with rotation.Trust. A worker gets only the authority's certificate.
	Keys pki.Files `json:"keys,omitempty"`
}

// KeyStatus answers an Order.
type KeyStatus struct {
	// Authority is the fingerprint of the one that signs the node's certificates.
	Authority string             `json:"authority"`
	Rotation  *rotation.Progress `json:"rotation,omitempty"`
	// Keys are the new ones of a control-plane node, so that any other can finish their rotation.
	Keys  pki.Files `json:"keys,omitempty"`
	Notes []string  `json:"notes,omitempty"`
}

// Finished is the last stage that the node has finished on the way to the authority to.
func (s KeyStatus) Finished(to string) rotation.Stage {
	switch {
	case s.Rotation != nil && s.Rotation.To == to:
		return s.Rotation.Finished
	case s.Authority == to:
		return rotation.Done
	}
	return 0
}

// Rotate gives an order to the member to, or to this node if to is nil. The node
// goes on with it if ctx ends.
func (c Client) Rotate(ctx context.Context, to *member.Member, o Order) (s KeyStatus, err error) {
	err = c.do(ctx, request{Op: opRotate, Member: to, Order: o}, func(r reply) bool { s = *r.Keys; return false })
	return s, err
}

// obey returns once the node has carried out o.
func (k *keeper) obey(o Order) (KeyStatus, error) {
	k.rotating.Lock()
	defer k.rotating.Unlock()
	if s, _ := k.snapshot(); s.State == Starting || s.State == Stopping {
		return KeyStatus{}, fmt.Errorf("it is %s", s.State)
	} else if err := checkOwnKeys(s.Config); err != nil && !k.launch.Plan.Role.IsWorker() {
		return KeyStatus{}, err
	}
	data, err := os.OpenRoot(k.launch.Cluster.Node().Data())
	if err != nil {
		return KeyStatus{}, err
	}
	defer data.Close()
	s := k.keyStatus()
	finished := s.Finished(o.To)
	if finished == rotation.Done && o.Stage == rotation.Refresh && k.launch.Plan.Role.IsWorker() {
		finished = rotation.Sign // It has joined since, under the new authority.
	}
	switch {
	case o.Stage == 0:
		stored, err := pki.ReadRotation(data)
		if stored != nil {
			s.Keys = stored.New
		}
		return s, err
	case o.Stage <= finished:
		return s, nil
	case s.Rotation != nil && s.Rotation.To != o.To && !k.hasMissedTheEnd(s, o):
		return s, errors.New("another kelp rotate has given it other keys")
	case o.Stage == rotation.Trust && s.Authority != o.From:
		return s, errors.New("it has another authority than the rest of the cluster")
	case o.Stage != finished+1 || o.Stage > rotation.Done:
		return s, fmt.Errorf("it has finished stage %d, and cannot go to stage %d", finished, o.Stage)
	}
	k.log.Printf("rotation to the authority %.8s: stage %d of %d", o.To, o.Stage, rotation.Done)
	notes, err := k.advance(k.stop.running, data, o)
	if err != nil {
		k.log.Printf("rotation: %v", err)
	}
	s = k.keyStatus()
	s.Notes = notes
	return s, err
}

// hasMissedTheEnd reports whether the node is a worker that is still in the rotation before o's.
func (k *keeper) hasMissedTheEnd(s KeyStatus, o Order) bool {
	return k.launch.Plan.Role.IsWorker() && s.Rotation.To == o.From
}

// checkOwnKeys refuses flags that point at the user's own keys or store. These may hold
// copies of kelp's keys, and a rotation would then lock out nodes or lose Secrets.
func checkOwnKeys(c config.Config) error {
	for _, component := range []struct {
		name  string
		flags config.Flags
		keys  string
	}{
		{"apiServer", c.APIServer.Flags, "encryption-provider-config etcd-servers etcd-servers-overrides etcd-prefix client-ca-file tls-cert-file " +
			"kubelet-certificate-authority kubelet-client-certificate requestheader-client-ca-file proxy-client-cert-file service-account-key-file service-account-signing-key-file"},
		{"controllerManager", c.ControllerManager.Flags, "root-ca-file service-account-private-key-file cluster-signing-cert-file"},
	} {
		for flag := range strings.FieldsSeq(component.keys) {
			if _, set := component.flags[flag]; set {
				return fmt.Errorf("its config sets %s.flags.%s, and kelp can replace keys only where it manages all of them", component.name, flag)
			}
		}
	}
	return nil
}

func (k *keeper) keyStatus() (s KeyStatus) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if keys := pki.Fingerprints(k.launch.Record.CA); len(keys) > 0 {
		s.Authority = keys[0]
	}
	s.Rotation = k.launch.Record.Rotation
	return s
}

// restartTime is how long restarted components may take to be ready.
const restartTime = 10 * time.Minute

func (k *keeper) checkRotation() health.Report {
	p := k.keyStatus().Rotation
	if p == nil {
		return health.Report{}
	}
	old := "the old keys still work"
	if p.Finished >= rotation.Drop {
		old = "the old keys may still work on other nodes"
	}
	return health.Warning("a rotation of the keys is unfinished, with %d of %d stages done here, and %s; kelp rotate on a control-plane node's host finishes it", p.Finished, rotation.Done, old)
}
