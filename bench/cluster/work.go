package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"kelp/bench/kube"
	"kelp/test/images"
)

var (
	podTypical = figure{Name: "One pod, from create to Ready", Unit: "ms", Label: "One pod to Ready"}
	podSlow    = figure{Name: "The same, 99th percentile", Unit: "ms"}
)

func (s *site) pods() typedcorev1.PodInterface { return s.api.Pods(metav1.NamespaceDefault) }

// pod runs the toolbox, which idles unless it has a command.
func (l *lab) pod(meta metav1.ObjectMeta, command ...string) *corev1.Pod {
	return &corev1.Pod{ObjectMeta: meta, Spec: corev1.PodSpec{
		Containers: []corev1.Container{{Name: "main", Image: l.registry.Plain + "/" + images.Toolbox.Name, Command: command}},
	}}
}

// measureSingles starts one pod at a time. The stacks take turns in tens, and are
// emptied between, so that no pod's start meets another's end.
func (l *lab) measureSingles(ctx context.Context) error {
	const turn = 10
	sites := l.rounds[0]
	return l.onNewClusters(ctx, sites, "singles", func() error {
		// Steady memory shows that the work of the start is over.
		if err := together(sites, func(s *site) error { _, err := l.steadyMemory(ctx, s); return err }); err != nil {
			return err
		}
		for done := 0; done < l.singles; done += turn {
			if err := inTurn(sites, done/turn, func(s *site) error {
				for range min(turn, l.singles-done) {
					took, err := l.runPods(ctx, s, 1)
					if err != nil {
						return err
					}
					l.report.add(podTypical, s.name, 1000*took.Seconds())
				}
				return kube.Clear(ctx, s.pods())
			}); err != nil {
				return err
			}
		}
		for name, all := range l.report.row(podTypical).Samples {
			l.report.add(podSlow, name, slices.Sorted(slices.Values(all))[(len(all)*99-1)/100])
		}
		return nil
	})
}

// onEmptyCluster calls work while the site alone runs a new cluster. added gives
// the megabytes that the cluster has gained since it was empty. A cluster that had
// done other work would be no baseline: Go takes minutes to give its memory back.
func (l *lab) onEmptyCluster(ctx context.Context, s *site, name string, work func(added func() (float64, error)) error) error {
	return l.onNewClusters(ctx, []*site{s}, name, func() error {
		empty, err := l.steadyMemory(ctx, s)
		if err != nil {
			return err
		}
		return work(func() (float64, error) {
			now, err := l.steadyMemory(ctx, s)
			return now - empty, err
		})
	})
}

// measureBursts starts many pods at once.
func (l *lab) measureBursts(ctx context.Context) error {
	for round := range l.bursts {
		if err := inTurn(l.rounds[0], round, func(s *site) error {
			return l.onEmptyCluster(ctx, s, fmt.Sprint("bursts-", round), func(added func() (float64, error)) error {
				return l.runBursts(ctx, s, added)
			})
		}); err != nil {
			return err
		}
	}
	return nil
}

func (l *lab) runBursts(ctx context.Context, s *site, added func() (float64, error)) error {
	for _, count := range []int{10, 100} {
		elapsed := figure{Name: fmt.Sprintf("%d pods at once, to Ready", count), Unit: "s"}
		memory := figure{Name: fmt.Sprintf("Anonymous memory for each of %d pods", count), Unit: "MB"}
		if count == 100 {
			elapsed.Label, memory.Label = "100 pods to Ready", "Memory for each pod"
		}
		if err := kube.Clear(ctx, s.pods()); err != nil {
			return err
		}
		took, err := l.runPods(ctx, s, count)
		if err != nil {
			return err
		}
		addedMB, err := added()
		if err != nil {
			return err
		}
		l.report.add(elapsed, s.name, took.Seconds())
		l.report.add(memory, s.name, addedMB/float64(count))
	}
	return nil
}

// runPods creates pods, and times them until all are Ready.
func (l *lab) runPods(ctx context.Context, s *site, count int) (time.Duration, error) {
	took, _, err := kube.RunPods(ctx, s.api, count, func(int) *corev1.Pod { return l.pod(metav1.ObjectMeta{GenerateName: "timed-"}) })
	return took, err
}

// measureObjects fills each stack with ConfigMaps of 1 kB, once.
func (l *lab) measureObjects(ctx context.Context) error {
	return inTurn(l.rounds[0], 0, func(s *site) error {
		return l.onEmptyCluster(ctx, s, "objects", func(added func() (float64, error)) error { return l.fill(ctx, s, added) })
	})
}

// fill pauses at each count, to read the memory and to list what is there.
func (l *lab) fill(ctx context.Context, s *site, added func() (float64, error)) error {
	objects, label := s.api.ConfigMaps(metav1.NamespaceDefault), map[string]string{"timed": ""}
	data := map[string]string{"text": strings.Repeat("0123456789", 100)}
	var made int
	var took time.Duration
	for _, count := range []int{1000, 10_000} {
		began := time.Now()
		if err := kube.Concurrently(count-made, func(i int) error {
			return kube.Create(ctx, objects, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint(made + i), Labels: label}, Data: data})
		}); err != nil {
			return err
		}
		made, took = count, took+time.Since(began)
		addedMB, err := added()
		if err != nil {
			return err
		}
		l.report.add(figure{Name: fmt.Sprintf("Create %d objects", count), Unit: "s"}, s.name, took.Seconds())
		l.report.add(figure{Name: fmt.Sprintf("Anonymous memory for %d objects", count), Unit: "MB"}, s.name, addedMB)
		for range 5 {
			began := time.Now()
			if list, err := objects.List(ctx, metav1.ListOptions{LabelSelector: "timed"}); err != nil {
				return err
			} else if len(list.Items) != count {
				return fmt.Errorf("listed %d of %d objects", len(list.Items), count)
			}
			l.report.add(figure{Name: fmt.Sprintf("List %d objects", count), Unit: "ms"}, s.name, 1000*time.Since(began).Seconds())
		}
	}
	return nil
}
