package keeper

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"kelp/internal/kubeconfig"
	"kelp/internal/pki"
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
	if k.launch.Plan.Foreign != nil {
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
	k.mu.Lock()
	record := k.launch.Record
	k.mu.Unlock()
	if k.launch.Plan.Joined {
		if err := k.askCluster(ctx, data, record.Authority(), patience); err != nil || k.launch.Plan.Worker {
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
	// An edit keeps what the user set through kelp kubectl config, such as a namespace.
	if kubeconfig.Check(cluster.Kubeconfig()) != nil {
		_ = os.Remove(cluster.Kubeconfig())
	}
	if err := kubeconfig.Add(ctx, cluster.Kubeconfig(), entry, true); err != nil {
		return err
	}
	k.admin.entry = entry
	for _, path := range record.Kubeconfigs {
		// A file of the user's that is broken must not stop the cluster.
		if err := kubeconfig.Refresh(ctx, path, entry); err != nil {
			k.log.Print(err)
		}
	}
	return nil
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
