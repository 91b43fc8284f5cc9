package controlplane

import (
	"context"
	"errors"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"

	"kelp/internal/node/controlplane/etcd"
)

// lead calls start once this node is the one to run the controllers, and fails
// when it no longer is, since they cannot be stopped short of the process.
// Upstream's own elections would end a process whose lease ran out with no rival,
// and make a restarted one wait for its former self.
func lead(ctx context.Context, node string, store *etcd.Member, api kubernetes.Interface, start func()) error {
	var once sync.Once
	for ctx.Err() == nil {
		leaderelection.RunOrDie(ctx, leaderelection.LeaderElectionConfig{
			Lock: &resourcelock.LeaseLock{
				LeaseMeta:  metav1.ObjectMeta{Namespace: metav1.NamespaceSystem, Name: "kelp-controllers"},
				Client:     api.CoordinationV1(),
				LockConfig: resourcelock.ResourceLockConfig{Identity: node},
			},
			LeaseDuration: 20 * time.Second, RenewDeadline: 15 * time.Second, RetryPeriod: 2 * time.Second,
			Callbacks: leaderelection.LeaderCallbacks{
				OnStartedLeading: func(context.Context) { once.Do(start) },
				OnStoppedLeading: func() {},
			},
		})
		// It returns only after it has led, or with ctx.
		if !store.Alone() {
			return errors.New("this node lost touch with the majority, and with it the lead")
		}
	}
	return nil
}
