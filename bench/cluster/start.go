package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kelp/bench/kube"
)

var (
	startFirst = figure{Name: "New cluster, with kelp's file not yet unpacked", Unit: "s"}
	startNew   = figure{Name: "New cluster, to a page by Service name", Unit: "s", Label: "Start a new cluster"}
	startAgain = figure{Name: "The same after `down`", Unit: "s", Label: "Start it again"}
)

// measureStarts times one start at a time, with no other cluster running.
func (l *lab) measureStarts(ctx context.Context) error {
	for round, sites := range l.rounds {
		err := inTurn(sites, round, func(s *site) error {
			timed := func(cluster string, figures ...figure) error {
				took, err := l.fetchPage(ctx, s, cluster)
				// Only this cluster is started again.
				if err == nil && slices.Contains(figures, startNew) {
					err = s.clearPage(ctx)
				}
				if err != nil {
					return err
				}
				for _, f := range figures {
					l.report.add(f, s.name, took.Seconds())
				}
				return s.stack.down(ctx)
			}
			// The stock stack has nothing to unpack.
			asNew := []figure{startFirst, startNew}
			if s.name == kelpName {
				if err := timed("first", startFirst); err != nil {
					return err
				}
				asNew = asNew[1:]
			}
			if err := timed("timed", asNew...); err != nil {
				return err
			}
			return timed("timed", startAgain)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// fetchPage starts a cluster, and times it until one pod has fetched a page from
// another by its Service's name.
func (l *lab) fetchPage(ctx context.Context, s *site, cluster string) (time.Duration, error) {
	bell, err := l.registry.Host.Listen("tcp", ":0")
	if err != nil {
		return 0, err
	}
	defer bell.Close()
	ctx, cancel := context.WithTimeout(ctx, kube.Patience)
	defer cancel()
	defer context.AfterFunc(ctx, func() { bell.Close() })()

	page := metav1.ObjectMeta{Name: pageName, Labels: map[string]string{"app": pageName}}
	service := &corev1.Service{ObjectMeta: page, Spec: corev1.ServiceSpec{Selector: page.Labels, Ports: []corev1.ServicePort{{Port: 80}}}}
	server := l.pod(page, "sh", "-c", "trap exit TERM; echo hello >/tmp/index.html; httpd -f -h /tmp & wait")
	// The tries overlap, since one that comes too soon may get no answer at all.
	const fetch = `trap exit TERM; while :; do (timeout 2 wget -qO- http://$2 | grep -q hello && nc $0 $1 </dev/null) & sleep 0.1; done`
	client := l.pod(metav1.ObjectMeta{Name: "fetch"}, "sh", "-c", fetch, l.registry.Host.IPv4.String(), strconv.Itoa(bell.Addr().(*net.TCPAddr).Port), pageName)

	began := time.Now()
	if s.api, err = s.stack.up(ctx, cluster); err != nil {
		return 0, err
	}
	services := s.api.Services(metav1.NamespaceDefault)
	if err := errors.Join(kube.Create(ctx, services, service), kube.Create(ctx, s.pods(), server), kube.Create(ctx, s.pods(), client)); err != nil {
		return 0, err
	}
	conn, err := bell.Accept()
	if err != nil {
		return 0, fmt.Errorf("wait for the page: %w", context.Cause(ctx))
	}
	return time.Since(began), conn.Close()
}

const pageName = "page"

func (s *site) clearPage(ctx context.Context) error {
	return errors.Join(s.api.Services(metav1.NamespaceDefault).Delete(ctx, pageName, metav1.DeleteOptions{}), kube.Clear(ctx, s.pods()))
}
