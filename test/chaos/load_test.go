//go:build e2e

package chaos

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const database = `apiVersion: v1
kind: ConfigMap
metadata: {name: access}
data: {rules: "local all all trust\nhost all all all trust\n"}
---
apiVersion: v1
kind: Service
metadata: {name: db}
spec: {type: NodePort, selector: {app: db}, ports: [{port: 5432, nodePort: 30432}]}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      nodeSelector: {kubernetes.io/hostname: kelp}
      containers:
      - name: postgres
        image: registry.test/postgres:1
        args: [-c, hba_file=/access/rules, -c, shared_buffers=8MB]
        env: [{name: POSTGRES_PASSWORD, value: unused}]
        volumeMounts: [{name: data, mountPath: /var/lib/postgresql/data}, {name: access, mountPath: /access}]
      volumes: [{name: access, configMap: {name: access}}]
  volumeClaimTemplates:
  - metadata: {name: data}
    spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
`

// A store takes numbered writes, and lists those that it has.
type store struct {
	name  string
	write func(u *user, ctx context.Context, n int) error
	list  func(u *user, ctx context.Context) ([]int, error)
}

// objectCount bounds the objects, so that late rounds cost what early ones do.
// Each holds many writes, as keys.
const objectCount = 20

var objectStore = store{
	name: "objects",
	write: func(u *user, ctx context.Context, n int) error {
		name, key := fmt.Sprint("writes-", n%objectCount), strconv.Itoa(n)
		_, err := u.api.maps.Patch(ctx, name, "application/merge-patch+json", fmt.Appendf(nil, `{"data": {%q: ""}}`, key), metav1.PatchOptions{})
		if apierrors.IsNotFound(err) {
			_, err = u.api.maps.Create(ctx, &corev1.ConfigMap{
				ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"writes": ""}}, Data: map[string]string{key: ""},
			}, metav1.CreateOptions{})
		}
		return err
	},
	list: func(u *user, ctx context.Context) ([]int, error) {
		list, err := u.api.maps.List(ctx, metav1.ListOptions{LabelSelector: "writes"})
		if err != nil {
			return nil, err
		}
		var keys []string
		for _, object := range list.Items {
			for key := range object.Data {
				keys = append(keys, key)
			}
		}
		return numbers(keys)
	},
}

var rowStore = store{
	name: "rows",
	write: func(u *user, ctx context.Context, n int) error {
		_, err := u.query(ctx, fmt.Sprintf("insert into writes values (%d)", n))
		return err
	},
	list: func(u *user, ctx context.Context) ([]int, error) {
		rows, err := u.query(ctx, "select n from writes")
		if err != nil {
			return nil, err
		}
		return numbers(rows)
	},
}

func numbers(words []string) ([]int, error) {
	all := make([]int, len(words))
	for i, word := range words {
		var err error
		if all[i], err = strconv.Atoi(word); err != nil {
			return nil, err
		}
	}
	slices.Sort(all)
	return all, nil
}

// A writer writes to a store without end, and remembers what was acknowledged.
type writer struct {
	store
	// tried is the number of the last write that was begun.
	tried atomic.Int64

	mu    sync.Mutex
	acked []int
	last  error
}

const writeEvery = 250 * time.Millisecond

// A load is the writers of one cluster.
type load []*writer

// startLoad starts the database, and writes objects and rows until the test ends.
func (u *user) startLoad() load {
	u.t.Helper()
	u.run(`kelp kubectl apply -f - <<<"$1"`, database)
	await(u.t, "the database", func() error {
		_, err := u.query(u.t.Context(), "create table if not exists writes (n int primary key)")
		return err
	})
	l := load{{store: objectStore}, {store: rowStore}}
	var writing sync.WaitGroup
	u.t.Cleanup(writing.Wait)
	for _, w := range l {
		writing.Go(func() {
			for ctx := u.t.Context(); ctx.Err() == nil; time.Sleep(writeEvery) {
				w.once(ctx, u)
			}
		})
	}
	return l
}

func (w *writer) once(ctx context.Context, u *user) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	n := int(w.tried.Add(1))
	err := w.write(u, ctx, n)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.last = err; err == nil {
		w.acked = append(w.acked, n)
	}
}

func (w *writer) state() (acked []int, last error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clip(w.acked), w.last
}

// acknowledged is what each writer has been promised so far.
func (l load) acknowledged() (all [][]int) {
	for _, w := range l {
		acked, _ := w.state()
		all = append(all, acked)
	}
	return all
}

// flowing returns a condition that holds once each store has acknowledged a
// write that was begun after this call.
func (l load) flowing() func() error {
	var marks []int
	for _, w := range l {
		marks = append(marks, int(w.tried.Load()))
	}
	return func() error {
		for i, w := range l {
			if acked, last := w.state(); len(acked) == 0 || acked[len(acked)-1] <= marks[i] {
				return fmt.Errorf("no %s are being written: %v", w.name, last)
			}
		}
		return nil
	}
}

// verify checks that u's cluster has each of the acknowledged writes.
func (l load) verify(u *user, acknowledged [][]int) {
	u.t.Helper()
	for i, w := range l {
		var have []int
		await(u.t, "the "+w.name, func() (err error) {
			ctx, cancel := context.WithTimeout(u.t.Context(), 10*time.Second)
			defer cancel()
			have, err = w.list(u, ctx)
			return err
		})
		lost := slices.DeleteFunc(slices.Clone(acknowledged[i]), func(n int) bool { _, ok := slices.BinarySearch(have, n); return ok })
		if len(lost) > 0 {
			u.t.Fatalf("%d of %d acknowledged writes of %s are lost: %v", len(lost), len(acknowledged[i]), w.name, lost)
		}
	}
}

func (l load) String() string {
	var parts []string
	for i, acked := range l.acknowledged() {
		parts = append(parts, fmt.Sprintf("%d to %s", len(acked), l[i].name))
	}
	return "acknowledged writes: " + strings.Join(parts, ", ")
}
