package keeper

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"kelp/internal/contract/pki"
	"kelp/internal/host/kubeconfig"
)

// renewEvery is how often certificates are checked. The clock behind it stands
// still while the host sleeps, so it is short beside their life.
const renewEvery = 10 * time.Minute

// A joined node waits this long for certificates that it can still do without.
// A start leaves them to the next check, which has time to get past servers that
// are lost.
const startPatience, checkPatience = 5 * time.Second, 2 * time.Minute

// admin is the administrator's current kubeconfig entry. Its lock orders the
// edits of kubeconfigs.
type admin struct {
	sync.Mutex
	entry kubeconfig.Entry
	// stale says why each of the user's files still lacks that entry.
	stale atomic.Pointer[[]error]
}

func (k *keeper) keepRenewing(ctx context.Context) {
	tick := time.NewTicker(renewEvery)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
			if err := k.renew(ctx, checkPatience); err != nil {
				k.log.Print(err)
			}
		}
	}
}

// renew issues the certificates that are due, and brings the kubeconfigs that
// have the cluster up to date.
func (k *keeper) renew(ctx context.Context, patience time.Duration) error {
	if k.launch.Plan.Role.IsMixed() {
		return nil // Its one certificate is the kubelet's, which renews it.
	}
	k.admin.Lock()
	defer k.admin.Unlock()
	cluster := k.launch.Cluster
	data, err := os.OpenRoot(cluster.Node().Data())
	if err != nil {
		return err
	}
	defer data.Close()
	if err := k.followRotation(data); err != nil {
		return err
	}
	k.mu.Lock()
	record := k.launch.Record
	k.mu.Unlock()
	if k.launch.Plan.Role.HasJoined() {
		if err := k.askCluster(ctx, data, record.Authority(), patience); err != nil || k.launch.Plan.Role.IsWorker() {
			return err
		}
	}
	// The plan says only whether the cluster had been up before this start.
	node := k.launch.Plan
	node.WasUp = len(record.CA) > 0
	credentials, err := pki.Ensure(data, &node, time.Now())
	if err != nil {
		return fmt.Errorf("issue certificates: %w", err)
	}
	if slices.Equal(credentials.Cert, k.admin.entry.Cert) && slices.Equal(credentials.CA, k.admin.entry.CA) {
		return nil
	}
	entry := kubeconfig.Entry{Name: cluster.Context(), Server: record.Server(), CA: credentials.CA, Cert: credentials.Cert, Key: credentials.Key}
	if err := writeOwnKubeconfig(ctx, cluster.Kubeconfig(), entry); err != nil {
		return err
	}
	k.admin.entry = entry
	k.refreshKubeconfigs(ctx)
	return nil
}

func writeOwnKubeconfig(ctx context.Context, path string, entry kubeconfig.Entry) error {
	// An edit keeps what the user set through kelp kubectl config, such as a namespace.
	if kubeconfig.Check(path) != nil || !kubeconfig.Holds(path, entry) {
		_ = os.Remove(path)
	}
	return kubeconfig.Add(ctx, path, entry, true)
}

// refreshKubeconfigs needs the admin's lock. A file of the user's that is broken
// must not stop the cluster, so it is reported, and tried again.
func (k *keeper) refreshKubeconfigs(ctx context.Context) {
	k.mu.Lock()
	paths := k.launch.Record.Kubeconfigs
	k.mu.Unlock()
	var stale []error
	for _, path := range paths {
		if err := kubeconfig.Refresh(ctx, path, k.admin.entry); err != nil {
			stale = append(stale, fmt.Errorf("the context %s may be out of date in a file: %w", k.admin.entry.Name, err))
		}
	}
	k.admin.stale.Store(&stale)
}

// staleKubeconfigs says which of the user's files could not be brought up to date.
func (k *keeper) staleKubeconfigs() []error {
	if stale := k.admin.stale.Load(); stale != nil {
		return *stale
	}
	return nil
}

// mendKubeconfig puts back the cluster's own kubeconfig, and tries the stale ones again.
func (k *keeper) mendKubeconfig(ctx context.Context) error {
	if !k.admin.TryLock() {
		return nil // A renewal may be waiting for another host.
	}
	defer k.admin.Unlock()
	if len(k.staleKubeconfigs()) > 0 {
		k.refreshKubeconfigs(ctx)
	}
	path := k.launch.Cluster.Kubeconfig()
	if info, err := os.Stat(path); k.admin.entry.Name == "" || err == nil && info.Size() > 0 {
		return nil
	}
	return writeOwnKubeconfig(ctx, path, k.admin.entry)
}

func (k *keeper) addKubeconfig(ctx context.Context, path string, use bool) error {
	k.admin.Lock()
	defer k.admin.Unlock()
	if k.admin.entry.Name == "" {
		return errors.New("the cluster is still starting")
	}
	// Recorded first, so that kelp delete finds the entry whatever happens next.
	if err := k.recordKubeconfig(path, k.admin.entry.CA); err != nil {
		return err
	}
	if err := writeOwnKubeconfig(ctx, k.launch.Cluster.Kubeconfig(), k.admin.entry); err != nil {
		return err
	}
	return kubeconfig.Add(ctx, path, k.admin.entry, use)
}

func (k *keeper) recordKubeconfig(path string, ca []byte) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	record := k.launch.Record
	if slices.Contains(record.Kubeconfigs, path) && slices.Equal(record.CA, ca) {
		return nil
	}
	if record.CA = ca; !slices.Contains(record.Kubeconfigs, path) {
		record.Kubeconfigs = append(record.Kubeconfigs, path)
	}
	if err := k.launch.Cluster.Save(&record); err != nil {
		return err // The next try must not take it for saved.
	}
	k.launch.Record.CA, k.launch.Record.Kubeconfigs = record.CA, record.Kubeconfigs
	return nil
}
