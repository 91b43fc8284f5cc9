package logins

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"sync"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"kelp/internal/contract/login"
)

// reviewEvery bounds how late a login's end is noticed if the clock jumps, and how soon a failure is tried again.
const reviewEvery = 10 * time.Second

// records are the logins that this server knows.
type records struct {
	api            func() (kubernetes.Interface, error)
	caFile, marker string
	synced         func() bool

	mu sync.Mutex
	// byName has them by the name of their ClusterRole.
	byName map[string]*record
	// timer is set while there is a record.
	timer *time.Timer
	// marked is the marker's time.
	marked time.Time
}

// A record's context ends with its login.
type record struct {
	login.Login
	role *rbacv1.ClusterRole
	ctx  context.Context
	end  context.CancelFunc
}

func (r *records) follow(roles cache.SharedInformer) error {
	r.byName = map[string]*record{}
	// An earlier process may have left it.
	if err := r.mark(time.Time{}); err != nil {
		return err
	}
	observe := func(obj any) {
		if role, ok := obj.(*rbacv1.ClusterRole); ok {
			r.update(role)
		}
	}
	registration, err := roles.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    observe,
		UpdateFunc: func(_, obj any) { observe(obj) },
		DeleteFunc: func(obj any) {
			if name, err := cache.DeletionHandlingObjectToName(obj); err == nil {
				r.update(&rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{Name: name.Name}})
			}
		},
	})
	if err == nil {
		r.synced = registration.HasSynced
	}
	return err
}

// read does not let a finalizer put off a revocation.
func read(role *rbacv1.ClusterRole) (login.Login, bool) {
	l, ok := login.FromRecord(role.Name, role.Annotations)
	return l, ok && role.DeletionTimestamp == nil
}

func (r *records) update(role *rbacv1.ClusterRole) {
	l, isLogin := read(role)
	r.mu.Lock()
	defer r.mu.Unlock()
	old := r.byName[role.Name]
	if old == nil && !isLogin {
		return
	} else if old != nil && isLogin && old.User() == l.User() && old.ctx.Err() == nil {
		old.Login, old.role = l, role
	} else {
		if old != nil {
			old.end()
			delete(r.byName, role.Name)
		}
		if isLogin {
			ctx, end := context.WithCancel(context.Background())
			r.byName[role.Name] = &record{l, role, ctx, end}
		}
	}
	r.review()
}

// review ends the logins that are over, and tells the agent of the rest. It needs mu.
func (r *records) review() {
	now, wait := time.Now(), reviewEvery
	ca, caErr := os.ReadFile(r.caFile)
	var last time.Time
	var over []*rbacv1.ClusterRole
	for _, e := range r.byName {
		if e.Valid(now, ca) {
			wait = min(wait, e.Expires.Sub(now))
			if e.Expires.After(last) {
				last = e.Expires
			}
		} else if caErr == nil {
			e.end()
			over = append(over, e.role)
		}
	}
	if !last.Equal(r.marked) {
		if err := r.mark(last); err != nil {
			klog.ErrorS(err, "Cannot tell the network agent of the logins; will retry")
		}
	}
	if len(over) > 0 {
		go r.remove(over)
	}
	if r.timer != nil {
		r.timer.Stop()
	}
	if r.timer = nil; len(r.byName) > 0 {
		r.timer = time.AfterFunc(wait, func() {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.review()
		})
	}
}

// mark has the agent admit the host's other users until then, or for the zero time no longer.
func (r *records) mark(until time.Time) (err error) {
	if until.IsZero() {
		if err = os.Remove(r.marker); errors.Is(err, fs.ErrNotExist) {
			err = nil
		}
	} else {
		temp := r.marker + ".new"
		err = errors.Join(os.WriteFile(temp, nil, 0o600), os.Chtimes(temp, until, until), os.Rename(temp, r.marker))
	}
	if err == nil {
		r.marked = until
	}
	return err
}

// remove deletes records. The garbage collector then deletes their bindings.
func (r *records) remove(roles []*rbacv1.ClusterRole) {
	ctx, cancel := context.WithTimeout(context.Background(), reviewEvery)
	defer cancel()
	for _, role := range roles {
		api, err := r.api()
		if err == nil {
			err = api.RbacV1().ClusterRoles().Delete(ctx, role.Name, *metav1.NewRVDeletionPrecondition(role.ResourceVersion))
		}
		if err != nil && !apierrors.IsNotFound(err) && !apierrors.IsConflict(err) {
			klog.ErrorS(err, "Cannot delete a login that has ended; will retry", "role", role.Name)
		}
	}
}

// find returns the login with this token, and a context that ends with it.
func (r *records) find(ctx context.Context, name, token string) (l login.Login, lasts context.Context, _ error) {
	if !r.synced() {
		return l, nil, apierrors.NewServiceUnavailable("the server is starting")
	}
	unknown := apierrors.NewUnauthorized(login.Unknown)
	r.mu.Lock()
	if e := r.byName[login.Prefix+name]; e != nil {
		l, lasts = e.Login, e.ctx
	}
	r.mu.Unlock()
	if lasts == nil || !l.Accepts(token) {
		return l, nil, unknown
	}
	// The cache may lag behind a revocation at another server, and for ever if this one is cut off.
	role, err := r.fetch(ctx, name)
	ca, caErr := os.ReadFile(r.caFile)
	if apierrors.IsNotFound(err) {
		return l, nil, unknown
	} else if err := errors.Join(err, caErr); err != nil {
		klog.ErrorS(err, "Cannot check a login", "login", name)
		return l, nil, apierrors.NewServiceUnavailable("the server cannot check logins now")
	}
	l, ok := read(role)
	if !ok || !l.Accepts(token) || !l.Valid(time.Now(), ca) {
		return l, nil, unknown
	}
	return l, lasts, nil
}

func (r *records) fetch(ctx context.Context, name string) (*rbacv1.ClusterRole, error) {
	api, err := r.api()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, reviewEvery)
	defer cancel()
	return api.RbacV1().ClusterRoles().Get(ctx, login.Prefix+name, metav1.GetOptions{})
}
