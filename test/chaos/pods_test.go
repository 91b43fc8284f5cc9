//go:build e2e

package chaos

import (
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// idlePod is a pod on the first node that does nothing, and ends at once when asked to.
func idlePod(name string) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: corev1.PodSpec{
			NodeSelector: map[string]string{corev1.LabelHostname: "kelp"},
			Containers:   []corev1.Container{{Name: "c", Image: reg.TLS + "/toolbox:1"}},
			// A signal that comes before the shell has set its trap is lost.
			TerminationGracePeriodSeconds: new(int64(2)),
		},
	}
}

// runs fails unless the pod's container is running.
func (u *user) runs(name string) error {
	pod, err := u.api.pods.Get(u.t.Context(), name, metav1.GetOptions{})
	if err == nil && (len(pod.Status.ContainerStatuses) == 0 || !pod.Status.ContainerStatuses[0].Ready) {
		err = fmt.Errorf("pod %s is %s: %+v", name, pod.Status.Phase, pod.Status.ContainerStatuses)
	}
	return err
}

// runPod checks that a new pod starts, and then asks for its end.
func (u *user) runPod(name string) {
	u.t.Helper()
	u.createPod(idlePod(name))
	await(u.t, "a new pod to run", func() error { return u.runs(name) })
	await(u.t, "a pod to be deleted", func() error { return u.removePod(name) })
}

func (u *user) createPod(pod *corev1.Pod) {
	u.t.Helper()
	await(u.t, "a pod to be accepted", func() error { return u.addPod(pod) })
}

func (u *user) addPod(pod *corev1.Pod) error {
	_, err := u.api.pods.Create(u.t.Context(), pod, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}

func (u *user) removePod(name string) error {
	err := u.api.pods.Delete(u.t.Context(), name, metav1.DeleteOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// hasOnly fails if there are other pods than the named ones.
func (u *user) hasOnly(names ...string) error {
	pods, err := u.api.pods.List(u.t.Context(), metav1.ListOptions{})
	if err != nil {
		return err
	}
	var errs []error
	for _, pod := range pods.Items {
		if !slices.Contains(names, pod.Name) {
			errs = append(errs, fmt.Errorf("pod %s is still there", pod.Name))
		}
	}
	return errors.Join(errs...)
}
