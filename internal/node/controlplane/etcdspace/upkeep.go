package etcdspace

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"kelp/internal/sys/atomicfile"
)

// Start begins to guard a member that is ready. It clears an alarm from the last
// run or from a snapshot, so that the API server can start.
func (g *Guard) Start(ctx context.Context, s *etcdserver.EtcdServer) error {
	g.server.Store(s)
	return g.disarm(ctx, s)
}

// Run frees space whenever there is cause, until ctx ends.
func (g *Guard) Run(ctx context.Context) {
	k := &upkeep{Guard: g, s: g.server.Load()}
	for said := ""; ; {
		select {
		case <-ctx.Done():
			return
		case <-g.wake:
		}
		// Watchers get a moment to pass the revision that may be compacted.
		revision, then := k.s.KV().Rev(), moment{inUse: g.usage(k.s).inUse, deleted: g.deleted.Load()}
		select {
		case <-ctx.Done():
			return
		case <-time.After(time.Second):
		}
		if err := k.pass(ctx, revision, then); err == nil {
			said = ""
		} else if ctx.Err() == nil && err.Error() != said {
			klog.ErrorS(err, "Cannot free space in etcd")
			said = err.Error()
		}
	}
}

// upkeep remembers what was last done, so that nothing is repeated in vain.
type upkeep struct {
	*Guard
	s                       *etcdserver.EtcdServer
	compacted, defragmented moment
	// nextDefragment keeps a member answering nine tenths of the time.
	nextDefragment time.Time
}

// moment is the state of a member at some time.
type moment struct {
	at             time.Time
	inUse, deleted int64
}

const (
	// compactEvery spares long lists and slow watchers, which a compaction ends,
	// while there is still room.
	compactEvery = 15 * time.Second
	// manyDeleted small objects can leave every page in use, and half empty.
	manyDeleted = 1000
)

// pass frees what it can of the history before revision, which was the last one then.
func (k *upkeep) pass(ctx context.Context, revision int64, then moment) error {
	deleted := then.deleted
	u, alarmed := k.usage(k.s), len(alarms(k.s, etcdserverpb.AlarmType_NOSPACE)) > 0
	// The API server compacts too, but keeps five to ten minutes of history.
	due := u.full || alarmed || u.nearlyFull() && time.Since(k.compacted.at) > compactEvery
	changed := deleted > k.compacted.deleted || u.inUse > k.compacted.inUse+k.quota/50 || time.Since(k.compacted.at) > 4*compactEvery
	if due && changed {
		_, err := k.s.Compact(ctx, &etcdserverpb.CompactionRequest{Revision: revision, Physical: true})
		if err != nil && !errors.Is(err, mvcc.ErrCompacted) {
			return fmt.Errorf("compact: %w", err)
		}
		later := max(u.inUse-then.inUse, 0) // That is for the next compaction.
		u = k.usage(k.s)
		k.compacted = moment{time.Now(), u.inUse - later, deleted}
	}
	k.compacted.inUse = min(k.compacted.inUse, u.inUse)

	// Freed pages are counted at later writes, of which an alarm allows none.
	stuck := alarmed && !k.hasRoom(u) && (k.defragmented.at.IsZero() || deleted > k.defragmented.deleted)
	thinned := u.full && deleted >= k.defragmented.deleted+manyDeleted
	if (u.fragmented() || stuck || thinned) && time.Now().After(k.nextDefragment) {
		if err := k.defragment(ctx, u, alarmed, deleted); err != nil {
			k.nextDefragment = time.Now().Add(compactEvery)
			return fmt.Errorf("defragment: %w", err)
		}
	}
	return k.disarm(ctx, k.s)
}

// spareDisk is what a node needs free, or it evicts pods.
const spareDisk = 256 * mib

func (k *upkeep) defragment(ctx context.Context, before usage, alarmed bool, deleted int64) error {
	var disk unix.Statfs_t
	if unix.Statfs(k.dir, &disk) == nil && disk.Blocks > 0 && disk.Bavail*uint64(disk.Frsize) < uint64(before.inUse+spareDisk) {
		return errors.New("the disk has no room for a copy of the database")
	}
	// Under an alarm no turn can be taken, and no member takes writes anyway.
	if len(k.s.Cluster().Members()) > 1 && !alarmed {
		end, err := takeTurn(ctx, k.s)
		if err != nil {
			return err
		}
		defer end()
	}
	began := time.Now()
	if err := k.s.Defragment(); err != nil {
		return err
	}
	took := time.Since(began)
	k.defragmented, k.nextDefragment = moment{at: time.Now(), deleted: deleted}, time.Now().Add(9*took)
	klog.InfoS("Defragmented etcd", "fromMiB", before.file/mib, "toMiB", k.usage(k.s).file/mib, "took", took)
	// etcd does not, and a power cut would bring the old file back.
	return atomicfile.SyncDir(datadir.ToSnapDir(k.dir))
}

// turnKey exists while a member defragments, or for turnTime if it dies meanwhile.
const (
	turnKey  = "/kelp/defragmenting"
	turnTime = 10 * time.Minute
)

var errNotOurTurn = errors.New("another member is being defragmented")

func takeTurn(ctx context.Context, s *etcdserver.EtcdServer) (end func(), err error) {
	lease, err := s.LeaseGrant(ctx, &etcdserverpb.LeaseGrantRequest{TTL: int64(turnTime.Seconds())})
	if err != nil {
		return nil, err
	}
	end = func() { _, _ = s.LeaseRevoke(ctx, &etcdserverpb.LeaseRevokeRequest{ID: lease.ID}) } // Or else it expires.
	taken, err := s.Txn(ctx, &etcdserverpb.TxnRequest{
		Compare: []*etcdserverpb.Compare{{Key: []byte(turnKey), Target: etcdserverpb.Compare_CREATE, TargetUnion: &etcdserverpb.Compare_CreateRevision{}}},
		Success: []*etcdserverpb.RequestOp{{Request: &etcdserverpb.RequestOp_RequestPut{RequestPut: &etcdserverpb.PutRequest{Key: []byte(turnKey), Lease: lease.ID}}}},
	})
	if err == nil && !taken.Succeeded {
		err = errNotOurTurn
	}
	if err != nil {
		end()
		return nil, err
	}
	return end, nil
}

func (g *Guard) hasRoom(u usage) bool { return u.file < g.limit-g.reserve()/4 }

// disarm clears every member's alarm once this one has room: a member that is
// down or gone never would, and one that is still full raises it again.
func (g *Guard) disarm(ctx context.Context, s *etcdserver.EtcdServer) error {
	for _, alarm := range alarms(s, etcdserverpb.AlarmType_NOSPACE) {
		if !g.hasRoom(g.usage(s)) {
			break
		}
		if _, err := s.Alarm(ctx, &etcdserverpb.AlarmRequest{Action: etcdserverpb.AlarmRequest_DEACTIVATE, MemberID: alarm.MemberID, Alarm: alarm.Alarm}); err != nil {
			return fmt.Errorf("clear the alarm %v: %w", alarm.Alarm, err)
		}
		klog.InfoS("Cleared etcd's alarm", "alarm", alarm.Alarm)
	}
	return nil
}
