package kubelet

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func TestTheKubeletTakesNoInterruptedExitForAResult(t *testing.T) {
	const exited, running = runtimeapi.ContainerState_CONTAINER_EXITED, runtimeapi.ContainerState_CONTAINER_RUNNING
	for name, c := range map[string]struct {
		stopping       bool
		id             string
		finished       int64
		code, wantCode int32
		wantState      runtimeapi.ContainerState
	}{
		"ends during the stop":      {true, "a", 101, 0, 0, running},
		"ended before the stop":     {true, "a", 99, 0, 0, exited},
		"ends with no stop":         {false, "a", 101, 0, 0, exited},
		"cut short by the last one": {false, "cut", 50, 0, interruptedExitCode, exited},
		"and failed by itself":      {false, "cut", 50, 7, 7, exited},
	} {
		r := shutdownRuntime{stopBegan: func() (time.Time, bool) { return time.Unix(0, 100), c.stopping }, interrupted: []string{"cut"}}
		status := &runtimeapi.ContainerStatus{Id: c.id, State: exited, FinishedAt: c.finished, ExitCode: c.code}
		if r.correct(status); status.State != c.wantState || status.ExitCode != c.wantCode {
			t.Errorf("%s: %v with %d", name, status.State, status.ExitCode)
		}
	}

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	r := shutdownRuntime{stopBegan: func() (time.Time, bool) { return time.Now(), true }}
	if err := r.StartContainer(ctx, "a"); !errors.Is(err, context.Canceled) {
		t.Errorf("a start during the stop: %v", err)
	}
}

func TestWhichPodsAStopFails(t *testing.T) {
	job := []metav1.OwnerReference{{APIVersion: "batch/v1", Kind: "Job", Controller: new(true)}}
	const never, onFailure, always = corev1.RestartPolicyNever, corev1.RestartPolicyOnFailure, corev1.RestartPolicyAlways
	for name, c := range map[string]struct {
		policy corev1.RestartPolicy
		owners []metav1.OwnerReference
		// ran says of each container that has run whether the stop cut it short.
		ran                 map[string]bool
		fails, distrustMain bool
	}{
		"Never":                     {never, nil, map[string]bool{"main": true}, true, true},
		"a Job's, OnFailure":        {onFailure, job, map[string]bool{"main": true}, true, true},
		"bare, OnFailure":           {onFailure, nil, map[string]bool{"main": true}, false, true},
		"Always":                    {always, nil, map[string]bool{"main": true}, false, false},
		"done, but for its sidecar": {never, job, map[string]bool{"main": false, "sidecar": true}, false, false},
		"only its sidecar had run":  {never, job, map[string]bool{"sidecar": true}, true, false},
		"not started":               {never, job, nil, false, false},
	} {
		pod := &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{UID: "pod", OwnerReferences: c.owners},
			Spec:       corev1.PodSpec{RestartPolicy: c.policy, Containers: []corev1.Container{{Name: "main"}}},
		}
		stop := &lastStop{map[types.UID]map[string]*runtimeapi.ContainerStatus{"pod": {}}, map[string]bool{}}
		for container, interrupted := range c.ran {
			stop.latest["pod"][container] = &runtimeapi.ContainerStatus{Id: container, FinishedAt: 1}
			stop.interrupted[container] = interrupted
		}
		stop.release(pod)
		failed := stop.endAttempt(pod)
		if failed != c.fails || (pod.Status.Phase == corev1.PodFailed) != c.fails || stop.interrupted["main"] != c.distrustMain {
			t.Errorf("%s: failed %v, phase %q, interrupted %v", name, failed, pod.Status.Phase, stop.interrupted)
		}
	}
}

func TestDamagedCheckpointsAreDiscarded(t *testing.T) {
	const gone = "gone"
	root := t.TempDir()
	files := map[string][2]string{
		"cpu_manager_state":                          {"", gone},
		"allocated_pods_state":                       {`{"data": "{`, gone},
		"memory_manager_state":                       {`{"policyName": "None"}`, `{"policyName": "None"}`},
		"device-plugins/kubelet_internal_checkpoint": {"\x00\x00", gone},
		"pods/a/userns":                              {`{"uidMap`, ""},
		"pods/a/etc-hosts":                           {"text", "text"},
		"image_manager/pulled/sha":                   {"", ""},
	}
	for name, content := range files {
		path := filepath.Join(root, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(content[0]), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	if err := healCheckpoints(root); err != nil {
		t.Fatal(err)
	}
	for name, content := range files {
		data, err := os.ReadFile(filepath.Join(root, name))
		if errors.Is(err, os.ErrNotExist) {
			data = []byte(gone)
		}
		if string(data) != content[1] {
			t.Errorf("%s is %q, want %q", name, data, content[1])
		}
	}
}
