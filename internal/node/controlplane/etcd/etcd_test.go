package etcd

import (
	"context"
	"net/url"
	"os"
	"path/filepath"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/embed"

	"kelp/internal/contract/plan"
	"kelp/internal/node/component/client"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// loneConfig is kelp's own, in a new folder. With its election timeout of most
// of a minute, only electAtOnce can make the member lead in time.
func loneConfig(t *testing.T) *embed.Config {
	t.Chdir(t.TempDir()) // A socket's path must be short.
	c := newConfig(&plan.Node{})
	c.Dir, c.LogLevel = ".", "panic"
	c.ListenClientUrls = []url.URL{{Scheme: "unix", Path: "clients"}}
	c.ListenPeerUrls = []url.URL{{Scheme: "unix", Path: "peers"}}
	c.TickMs, c.ElectionMs, c.InitialElectionTickAdvance = 5000, 50_000, false
	return c
}

// run starts a member, writes to it and stops it. It reports whether that was new.
func run(t *testing.T, c *embed.Config, writes int) (wasNew bool) {
	t.Helper()
	running, err := embed.StartEtcd(c)
	check(t, err)
	defer running.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 45*time.Second)
	defer cancel()
	if err := awaitReady(ctx, running, &client.Startup{}); err != nil {
		t.Fatalf("the member does not lead before its election timeout; re-examine elect.go: %v", err)
	}
	wasNew = (&Member{running: running}).NeverWritten()
	for range writes {
		_, err := running.Server.Put(t.Context(), &etcdserverpb.PutRequest{Key: []byte("key")})
		check(t, err)
	}
	return wasNew
}

func TestALoneEtcdLeadsAtOnce(t *testing.T) {
	c := loneConfig(t)
	c.UnsafeNoFsync = true
	for range 4 {
		run(t, c, 150) // Enough for the next start to trim the log that it replays.
	}
}

func TestANewMemberTakesLittleSpace(t *testing.T) {
	c := loneConfig(t)
	run(t, c, 1)
	files, err := filepath.Glob("member/wal/*.wal")
	check(t, err)
	if len(files) != 1 {
		t.Fatalf("the log has the files %q", files)
	}
	info, err := os.Stat(files[0])
	check(t, err)
	if info.Size() > 8<<20 {
		t.Errorf("the log takes %d bytes", info.Size())
	}
}

func TestEtcdIsNewUntilItsFirstWrite(t *testing.T) {
	c := loneConfig(t)
	if !run(t, c, 0) {
		t.Error("it is not new at its first start")
	}
	if !run(t, c, 1) {
		t.Error("it is not new after a start that wrote nothing")
	}
	if run(t, c, 0) {
		t.Error("it is new after a write")
	}
}

// The writes only show whether the data was cleared away.
func TestAFirstStartThatWasCutShortIsDoneAgain(t *testing.T) {
	c := loneConfig(t)
	for range 2 {
		check(t, beginFirstStart(c.Dir))
		if !run(t, c, 1) {
			t.Fatal("the data of a start that was cut short is still there")
		}
	}
	check(t, endFirstStart(c.Dir))
	for range 2 {
		check(t, beginFirstStart(c.Dir))
		if run(t, c, 0) {
			t.Fatal("the data of an etcd that has been ready is gone")
		}
	}
}
