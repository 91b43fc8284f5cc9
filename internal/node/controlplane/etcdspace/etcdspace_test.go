package etcdspace

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.uber.org/zap"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

const quota = 16 * mib

type member struct {
	*Guard
	t      *testing.T
	s      *etcdserver.EtcdServer
	client *clientv3.Client
	stop   func()
}

// start starts an etcd in the working folder, since a socket's path must be short.
func start(t *testing.T) member {
	c := embed.NewConfig()
	c.Dir, c.LogLevel, c.TickMs, c.ElectionMs = "data", "panic", 10, 50
	c.ListenClientUrls = []url.URL{{Scheme: "unix", Path: "clients"}}
	c.ListenPeerUrls = []url.URL{{Scheme: "unix", Path: "peers"}}
	g := New(c, quota)
	etcd, err := embed.StartEtcd(c)
	check(t, err)
	<-etcd.Server.ReadyNotify()
	check(t, g.Start(t.Context(), etcd.Server))
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{"unix:clients"}, Logger: zap.NewNop()})
	check(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() { g.Run(ctx); close(done) }()
	return member{g, t, etcd.Server, client, func() {
		cancel()
		<-done
		client.Close()
		etcd.Close()
	}}
}

// do writes as the API server does.
func (m member) do(op clientv3.Op) error {
	_, err := m.client.Txn(m.t.Context()).Then(op).Commit()
	m.s.Backend().ForceCommit()
	return err
}

func (m member) put(key string, size int) error {
	return m.do(clientv3.OpPut(key, strings.Repeat("x", size)))
}

func (m member) says() string { return fmt.Sprint(m.Check(m.t.Context())) }

const well = "{[] []}"

// await renews a lease, as an idle cluster does, until done.
func (m member) await(what string, done func() bool) {
	m.t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			m.t.Fatalf("still waiting for %s: %+v, %s", what, m.usage(m.s).file, m.says())
		}
		_ = m.put("/registry/masterleases/self", 10)
	}
}

func TestAFullDatabaseTakesDeletionsAndRecovers(t *testing.T) {
	t.Chdir(t.TempDir())
	m := start(t)
	defer m.stop()
	check(t, m.put("pod", 100))
	if m.says() != well || len(m.wake) > 0 {
		t.Errorf("a small database says %s, or has upkeep", m.says())
	}
	var err error
	warned := false
	for i := 0; err == nil && i < 100; i++ {
		warned = warned || strings.Contains(m.says(), "{[] [etcd is nearly full")
		err = m.put(fmt.Sprint("big", i), mib/4)
	}
	if !warned || !strings.Contains(fmt.Sprint(err), "space exceeded") || !strings.Contains(m.says(), "{[etcd is full") {
		t.Fatalf("warned: %v; the last write: %v; now: %s", warned, err, m.says())
	}
	check(t, errors.Join(m.put("pod", 1000), m.put("/registry/leases/kube-node-lease/new", 100)))
	if m.put("pod", mib/4) == nil || m.put("small", 1) == nil {
		t.Error("a full database takes more data")
	}
	check(t, m.do(clientv3.OpDelete("big", clientv3.WithPrefix())))
	m.await("a small file", func() bool { return m.usage(m.s).file < quota/2 })
	check(t, m.put("small", 1))
	if m.says() != well {
		t.Error(m.says())
	}
}

func TestHistoryDoesNotKeepItFull(t *testing.T) {
	t.Chdir(t.TempDir())
	m := start(t)
	defer m.stop()
	for range 100 {
		check(t, m.put("one", mib/4))
	}
	m.await("a small file", func() bool { return m.usage(m.s).file < quota && m.says() == well })
}

func TestAlarmsAreCleared(t *testing.T) {
	t.Chdir(t.TempDir())
	m := start(t)
	defer func() { m.stop() }()
	// Plain puts get past the guard, and reach etcd's own quota.
	fill := func() {
		for i := 0; len(m.s.Alarms()) == 0; i++ {
			_, _ = m.client.Put(t.Context(), fmt.Sprint("big", i), strings.Repeat("x", mib))
			m.s.Backend().ForceCommit()
		}
		if !strings.Contains(m.says(), "NOSPACE") {
			t.Fatal(m.says())
		}
	}
	fill()
	check(t, m.do(clientv3.OpDelete("big", clientv3.WithPrefix())))
	m.await("the alarm to end", func() bool { return m.says() == well })

	fill()
	m.stop()
	m = start(t)
	check(t, m.put("big0", mib))
	if !strings.Contains(m.says(), "recovers by itself") {
		t.Error(m.says())
	}
}

func TestMembersTakeTurns(t *testing.T) {
	t.Chdir(t.TempDir())
	m := start(t)
	defer m.stop()
	for range 2 {
		end, err := takeTurn(t.Context(), m.s)
		check(t, err)
		if _, err := takeTurn(t.Context(), m.s); !errors.Is(err, errNotOurTurn) {
			t.Errorf("a second turn: %v", err)
		}
		end()
	}
	leases, err := m.s.LeaseLeases(t.Context(), &etcdserverpb.LeaseLeasesRequest{})
	if err != nil || len(leases.Leases) > 0 {
		t.Errorf("leases are left: %v, %v", leases, err)
	}
}

func TestOnlyMuchFreeSpaceIsWorthARewrite(t *testing.T) {
	for _, c := range []struct {
		file, inUse int64
		want        bool
	}{{50, 1, false}, {200, 150, false}, {200, 90, true}, {1900, 1200, false}, {2100, 1200, true}, {2100, 2080, false}} {
		if got := (usage{file: c.file * mib, inUse: c.inUse * mib, quota: 2048 * mib}).fragmented(); got != c.want {
			t.Errorf("%d of %d MiB in use: %v", c.inUse, c.file, got)
		}
	}
}
