package etcd

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/wal"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/plan"
	"kelp/internal/node/controlplane/backup"
	"kelp/internal/node/controlplane/etcdcheck"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/health"
)

// servedFile exists once the node's etcd has been ready. It lies outside etcd's
// folder, so that it shows the loss of that folder.
const servedFile = nodefs.Data + "/etcd-served"

func markedServed() bool {
	_, err := os.Lstat(servedFile)
	return err == nil
}

func markServed() error {
	if markedServed() {
		return nil
	}
	return atomicfile.Write(servedFile, nil, 0o600)
}

// prepareData returns once etcd can start on its folder and lose nothing.
func prepareData(c *embed.Config, n *plan.Node) error {
	if err := atomicfile.MkdirAll(c.Dir, 0o700); err != nil {
		return err
	}
	if err := backup.Seed(c); err != nil {
		return explainDamage(n, err)
	}
	// A node that joins counts as having been up from its first start.
	hasServed := markedServed() || n.WasUp && !n.Role.HasJoined()
	if !hasServed && !n.Role.HasJoined() {
		if err := beginFirstStart(c.Dir); err != nil {
			return err
		}
	}
	return explainDamage(n, etcdcheck.Member(c.Dir, hasServed))
}

// checkFiles reports what a running control plane has lost, and would not start
// without. etcd goes on with the files that it has open.
func checkFiles(n *plan.Node) (r health.Report) {
	lost := func(path string) {
		r.Add(health.Problem("%s is gone, and etcd will not start again; save a snapshot now, on this host, while etcd still has the objects", n.Folder.OnHost(path)))
	}
	db, log := datadir.ToBackendFileName(nodefs.Etcd), datadir.ToWALDir(nodefs.Etcd)
	if _, err := os.Stat(db); errors.Is(err, fs.ErrNotExist) {
		lost(db)
	} else if !wal.Exist(log) {
		lost(log)
	}
	data, err := os.OpenRoot(nodefs.Var)
	if err == nil {
		defer data.Close()
		err = pki.CheckKeys(data, n)
	}
	if err != nil {
		r.Add(health.Warning("%v", err))
	}
	return r
}

// explainDamage words a *etcdcheck.Damage for the user, and passes on any other error.
func explainDamage(n *plan.Node, err error) error {
	if damage, ok := errors.AsType[*etcdcheck.Damage](err); ok {
		return fmt.Errorf("%s %s, and a start would lose objects; %s", n.Folder.OnHost(damage.Path), damage.Fault, n.LossRemedy())
	}
	return err
}
