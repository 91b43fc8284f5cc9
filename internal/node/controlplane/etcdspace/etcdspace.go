// Package etcdspace keeps an etcd within its quota, and in shape.
//
// At its own quota etcd refuses every write but a plain delete, until someone
// clears an alarm. Most deletions begin with an update, such as a pod's or a
// namespace's, and so does a node's start. So etcd's own quota is set higher,
// and a Guard refuses only the writes that add data.
package etcdspace

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"slices"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"kelp/internal/sys/health"
)

// Guard looks after one member. It costs nothing while there is nothing to do:
// each write compares a few numbers, and wakes Run if need be.
type Guard struct {
	// quota bounds the bytes in use, and limit, which is etcd's own quota, the file.
	quota, limit int64
	dir          string
	server       atomic.Pointer[etcdserver.EtcdServer]
	wake         chan struct{}
	// deleted counts the deletions that this member was asked for.
	deleted atomic.Int64
	wasFull atomic.Bool
}

const mib = 1 << 20

// New sets c up for an etcd that holds quota bytes.
func New(c *embed.Config, quota int64) *Guard {
	g := &Guard{quota: quota, limit: quota, dir: c.Dir, wake: make(chan struct{}, 1)}
	// However large it has become, a start leaves room for deletions.
	if info, err := os.Stat(datadir.ToBackendFileName(c.Dir)); err == nil {
		g.limit = max(quota, info.Size())
	}
	g.limit += g.reserve()
	c.QuotaBackendBytes = g.limit
	c.GRPCAdditionalServerOptions = append(c.GRPCAdditionalServerOptions, grpc.ChainUnaryInterceptor(g.intercept))
	return g
}

func (g *Guard) reserve() int64 { return max(g.quota/4, 32*mib) }

// usage is the size of a member's database.
type usage struct {
	file, inUse, quota int64
	full               bool
}

func (g *Guard) usage(s *etcdserver.EtcdServer) usage {
	db := s.Backend()
	u := usage{file: db.Size(), inUse: db.SizeInUse(), quota: g.quota}
	// The figure wavers by a few objects with each write, so it must fall well below the quota.
	u.full = u.inUse >= u.quota || g.wasFull.Load() && u.inUse >= u.quota-max(u.quota/20, 4*mib)
	g.wasFull.Store(u.full)
	return u
}

func (u usage) nearlyFull() bool { return u.inUse >= u.quota/5*4 }

// fragmented reports whether enough of the file is free to be worth a rewrite,
// during which the member answers nothing.
func (u usage) fragmented() bool {
	free := u.file - u.inUse
	return free >= min(64*mib, u.quota/4) && (free >= u.file/2 || u.file >= u.quota)
}

func (u usage) String() string { return fmt.Sprintf("%d of %d MiB", u.inUse/mib, u.quota/mib) }

const remedy = "delete objects that you do not need, or raise etcd.quotaMiB"

// Check reports a database that is full, or nearly so.
func (g *Guard) Check(context.Context) health.Report {
	s := g.server.Load()
	switch u := g.usage(s); {
	case len(alarms(s, etcdserverpb.AlarmType_CORRUPT)) > 0:
		return health.Problem("etcd has found its database corrupt, and serves nothing; restore a snapshot")
	case len(alarms(s, etcdserverpb.AlarmType_NOSPACE)) > 0:
		return health.Problem("etcd is full (NOSPACE), with %v, and takes no writes; stop and start the cluster, and then %s", u, remedy)
	case u.full:
		return health.Problem("etcd is full, with %v of its quota, so no object can be created or grow; it recovers by itself once you %s", u, remedy)
	case u.nearlyFull():
		return health.Warning("etcd is nearly full, with %v of its quota, at which no object can be created; %s", u, remedy)
	}
	return health.Report{}
}

func alarms(s *etcdserver.EtcdServer, kind etcdserverpb.AlarmType) []*etcdserverpb.AlarmMember {
	return slices.DeleteFunc(s.Alarms(), func(a *etcdserverpb.AlarmMember) bool { return a.Alarm != kind })
}

// intercept sees each call of the API server, which writes in transactions alone.
func (g *Guard) intercept(ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	txn, isTxn := request.(*etcdserverpb.TxnRequest)
	s := g.server.Load()
	if !isTxn || s == nil {
		return next(ctx, request)
	}
	u := g.usage(s)
	if u.nearlyFull() || u.fragmented() || len(s.Alarms()) > 0 {
		defer g.wakeUp()
	}
	for _, op := range txn.Success {
		if op.GetRequestDeleteRange() != nil {
			defer g.deleted.Add(1)
		} else if put := op.GetRequestPut(); put != nil && u.full && adds(ctx, s, put) {
			// It starts with etcd's own words, which users search for.
			return nil, status.Errorf(codes.ResourceExhausted, "etcdserver: mvcc: database space exceeded: etcd is full, with %v; %s", u, remedy)
		}
	}
	return next(ctx, request)
}

func (g *Guard) wakeUp() {
	select {
	case g.wake <- struct{}{}:
	default:
	}
}

// slack is how much an object may grow by while etcd is full, as it does when it
// is marked for deletion or its status changes.
const slack = 4 << 10

// vital start the small keys that a running cluster must be able to create.
var vital = []string{"/registry/leases/kube-", "/registry/masterleases/", "/registry/minions/", "compact_rev_key"}

// adds reports whether a write makes an object, or makes one larger.
func adds(ctx context.Context, s *etcdserver.EtcdServer, put *etcdserverpb.PutRequest) bool {
	old, err := s.KV().Range(ctx, put.Key, nil, mvcc.RangeOptions{})
	if err == nil && len(old.KVs) > 0 {
		return len(put.Value) > len(old.KVs[0].Value)+slack
	}
	return !slices.ContainsFunc(vital, func(prefix string) bool { return bytes.HasPrefix(put.Key, []byte(prefix)) })
}
