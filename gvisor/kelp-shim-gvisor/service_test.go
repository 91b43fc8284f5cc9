package main

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/containerd/containerd/events"
	"github.com/containerd/containerd/runtime"
	"github.com/containerd/containerd/runtime/v2/shim"
	"github.com/containerd/containerd/runtime/v2/task"
)

// steps stands in for both upstream and the helper. It records each step, and
// fails the one named.
type steps struct {
	shim.Shim
	fail string
	seen []string
}

func (s *steps) run(args ...string) error {
	s.seen = append(s.seen, args[0])
	if args[0] == s.fail {
		return errors.New("refused")
	}
	return nil
}

func (s *steps) Create(context.Context, *task.CreateTaskRequest) (*task.CreateTaskResponse, error) {
	return &task.CreateTaskResponse{}, s.run("create")
}

func (s *steps) Delete(context.Context, *task.DeleteRequest) (*task.DeleteResponse, error) {
	return nil, s.run("delete")
}

func TestIDsAreHeldForAsLongAsTheSandboxExists(t *testing.T) {
	for _, c := range []struct {
		fail, exec string
		want       []string
	}{
		{"", "", []string{"fit", "create", "delete", "release"}},
		{"", "an-exec", []string{"fit", "create", "delete"}},
		{"fit", "", []string{"fit", "release"}},
		{"create", "", []string{"fit", "create", "release"}},
		{"delete", "", []string{"fit", "create", "delete"}},
	} {
		record := &steps{fail: c.fail}
		s := &service{Shim: record, helper: record.run, oomKills: podOOMKills}
		_, err := s.Create(t.Context(), &task.CreateTaskRequest{ID: "sandbox", Bundle: t.TempDir()})
		if err == nil {
			_, err = s.Delete(t.Context(), &task.DeleteRequest{ID: "sandbox", ExecID: c.exec})
		}
		if (err != nil) != (c.fail != "") || !slices.Equal(record.seen, c.want) {
			t.Errorf("%+v: got %v, %v", c, record.seen, err)
		}
	}
}

type absentContainerd struct {
	shim.Publisher
	topics []string
}

func (a *absentContainerd) Publish(_ context.Context, topic string, _ events.Event) error {
	a.topics = append(a.topics, topic)
	return errors.New("connection refused")
}

func TestPublisherHidesFailuresAndTheLoginsOOMKills(t *testing.T) {
	var below absentContainerd
	for _, topic := range []string{runtime.TaskOOMEventTopic, runtime.TaskExitEventTopic} {
		if err := (publisher{&below}).Publish(t.Context(), topic, nil); err != nil {
			t.Error(err)
		}
	}
	if !slices.Equal(below.topics, []string{runtime.TaskExitEventTopic}) {
		t.Errorf("sent %v, want only the exit", below.topics)
	}
}
