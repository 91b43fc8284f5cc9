package etcd

import (
	"context"
	"expvar"
	"time"

	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
	"k8s.io/apimachinery/pkg/util/wait"
)

// electAtOnce spares a lone member the election timeout, of up to a second, that it
// would wait out before it leads. The message is that of a leader who hands over.
func electAtOnce(ctx context.Context, s *etcdserver.EtcdServer) {
	self := uint64(s.MemberID())
	_ = wait.PollUntilContextCancel(ctx, 5*time.Millisecond, false, func(ctx context.Context) (bool, error) {
		// Its log may name members that its database did not have yet.
		if s.Lead() != raft.None || len(s.Cluster().Members()) > 1 {
			return true, nil
		}
		if !replayed() {
			return false, nil
		}
		return false, s.Process(ctx, &raftpb.Message{Type: raftpb.MsgTimeoutNow.Enum(), From: &self, To: &self})
	})
}

// replayed reports whether Raft knows that its whole log is applied. The server
// knows a moment sooner and then trims the log, and an election in that moment
// panics. Only this variable shows Raft's own view.
func replayed() bool {
	published, ok := expvar.Get("raft.status").(expvar.Func)
	if !ok {
		return false
	}
	status, ok := published.Value().(raft.Status)
	return ok && status.Applied > 0 && status.Applied >= status.GetCommit()
}
