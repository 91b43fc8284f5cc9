package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"

	"kelp/internal/contract/member"
	"kelp/internal/contract/pki"
	"kelp/internal/host/join"
	"kelp/internal/host/state"
	"kelp/internal/sys/atomicfile"
)

// An invitation is what of a token is no secret. It is stored before a node asks
// to join, so that a delete can take the Node out again even if the join was cut
// short before there was a record.
type invitation struct {
	Servers []netip.AddrPort `json:"servers"`
	CA      []byte           `json:"ca"`
}

func invitationFile(c state.Cluster) string {
	return filepath.Join(string(c.Node()), "invitation.json")
}

func loadInvitation(c state.Cluster) (i invitation, ok bool) {
	data, err := os.ReadFile(invitationFile(c))
	return i, err == nil && json.Unmarshal(data, &i) == nil
}

func saveInvitation(ctx context.Context, c state.Cluster, t join.Token, p Progress) error {
	if earlier, ok := loadInvitation(c); ok && !pki.SameCluster(earlier.CA, t.CA) {
		withdraw(ctx, c, p)
	}
	data, err := json.Marshal(invitation{t.Servers, t.CA})
	if err != nil {
		return err
	}
	return atomicfile.Write(invitationFile(c), append(data, '\n'), 0o600)
}

// withdraw takes the node out of a cluster that it has asked to join, and that
// its record does not name.
func withdraw(ctx context.Context, c state.Cluster, p Progress) {
	i, ok := loadInvitation(c)
	if !ok {
		return
	}
	ctx, cancel := context.WithTimeoutCause(ctx, leaveTime, errNoAnswer)
	defer cancel()
	key, err := c.Node().Key()
	var api join.Member
	if err == nil {
		api, err = join.NewMember(i.Servers, i.CA, pki.MemberKey(key))
	}
	if err == nil {
		err = api.Leave(ctx)
	}
	if err == nil {
		p.Note(fmt.Sprintf("an earlier kelp join had made the Node %s, which is now out of its cluster", c.Name))
	} else if !errors.Is(err, member.ErrNoMember) {
		p.Note(fmt.Sprintf("an earlier kelp join may have made the Node %s, which could not be removed: %v; run kubectl delete node %[1]s in its cluster", c.Name, err))
	}
}

// DefaultToDelete is for a delete that was given no name. If c does not exist,
// it returns what is left of a join under this host's name, if anything is.
func DefaultToDelete(c state.Cluster) state.Cluster {
	node := state.Cluster{Home: c.Home, Name: HostNodeName()}
	if _, invited := loadInvitation(node); invited && !c.Exists() && !node.Exists() && !node.Node().Locked() {
		return node
	}
	return c
}
