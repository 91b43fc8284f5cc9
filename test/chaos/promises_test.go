//go:build e2e

package chaos

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"kelp/internal/contract/nodefs"
	"kelp/test/images"
)

// promises are what a cluster has acknowledged, and so must have after a power cut.
type promises struct {
	objects                 []string
	claims                  []claimed
	loaded, pulled, removed []string
}

// claimed says that so many rows were synced to a claim.
type claimed struct {
	name string
	rows int
}

func (p promises) String() string {
	rows := 0
	for _, c := range p.claims {
		rows += c.rows
	}
	return fmt.Sprintf("%d objects, %d rows and %d images", len(p.objects), rows, len(p.loaded)+len(p.pulled))
}

// inSnapshot is a copy of what a snapshot keeps.
func (p promises) inSnapshot() promises {
	return promises{objects: slices.Clone(p.objects), claims: slices.Clone(p.claims), loaded: slices.Clone(p.loaded)}
}

// reconnect makes the clients anew, from the kubeconfig on the disk.
func (o *outage) reconnect() {
	config, err := clientcmd.BuildConfigFromFlags("", o.disk.Outside(o.disk.Path+"/kubeconfig"))
	check(o.t, err)
	config.Dial, config.QPS = o.Dial, -1
	client, err := kubernetes.NewForConfig(config)
	check(o.t, err)
	core := client.CoreV1()
	o.api.pods, o.api.maps = core.Pods(metav1.NamespaceDefault), core.ConfigMaps(metav1.NamespaceDefault)
	o.claims = core.PersistentVolumeClaims(metav1.NamespaceDefault)
}

func (o *outage) writeObject(ctx context.Context, name string) error {
	_, err := o.api.maps.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: map[string]string{"name": name}}, metav1.CreateOptions{})
	return err
}

// writeObjects writes until stop is called, which returns the names that were acknowledged.
func (o *outage) writeObjects() (stop func() []string) {
	ctx, cancel := context.WithCancel(o.t.Context())
	done := make(chan []string)
	go func() {
		var names []string
		for i := 0; ctx.Err() == nil; i++ {
			if name := fmt.Sprintf("object-%d-%d", o.round, i); o.writeObject(ctx, name) == nil {
				names = append(names, name)
			}
			time.Sleep(100 * time.Millisecond)
		}
		done <- names
	}()
	return func() []string {
		cancel()
		return <-done
	}
}

// rowWriter prints each row's number when the row is synced. It writes in its first run only.
const rowWriter = `trap 'exit 0' TERM; [ -e /claim/rows ] || for i in $(seq 100); do
	echo $i | dd of=/claim/rows oflag=append conv=notrunc,fsync status=none && echo $i; sleep 0.05; done; sleep 86400 & wait`

// writeRows has a pod write to a new claim, and counts what it acknowledges, up to twenty rows.
func (o *outage) writeRows(ctx context.Context, name string, rows *int) error {
	if _, err := o.claims.Create(ctx, &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: corev1.PersistentVolumeClaimSpec{
			AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			Resources:   corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Mi")}},
		},
	}, metav1.CreateOptions{}); err != nil {
		return err
	}
	pod := idlePod(name)
	pod.Spec.HostUsers = o.hostUsers()
	pod.Spec.Containers[0].Command = []string{"sh", "-c", rowWriter}
	pod.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "claim", MountPath: "/claim"}}
	pod.Spec.Volumes = []corev1.Volume{{Name: "claim", VolumeSource: corev1.VolumeSource{
		PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name},
	}}}
	if _, err := o.api.pods.Create(ctx, pod, metav1.CreateOptions{}); err != nil {
		return err
	}
	for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
		log, err := o.api.pods.GetLogs(name, &corev1.PodLogOptions{Follow: true}).Stream(ctx)
		if err != nil {
			continue
		}
		for lines := bufio.NewScanner(log); *rows < 20 && lines.Scan(); {
			_, _ = fmt.Sscan(lines.Text(), rows) // Any other line acknowledges nothing.
		}
		if log.Close(); *rows >= 20 {
			return nil
		}
	}
	return ctx.Err()
}

// hostUsers gives the pods of every other round a block of IDs, if the user has any.
func (o *outage) hostUsers() *bool { return new(o.SubIDs == 0 || o.round/4%2 == 0) }

func (o *outage) verify() {
	o.t.Helper()
	ctx := o.t.Context()
	objects, err := o.api.maps.List(ctx, metav1.ListOptions{})
	check(o.t, err)
	for _, name := range o.promised.objects {
		if !slices.ContainsFunc(objects.Items, func(m corev1.ConfigMap) bool { return m.Data["name"] == name }) {
			o.t.Fatalf("the object %s is lost", name)
		}
	}
	for _, c := range o.promised.claims {
		claim, err := o.claims.Get(ctx, c.name, metav1.GetOptions{})
		check(o.t, err)
		data, err := os.ReadFile(o.disk.Outside(o.disk.Path + "/" + dataDir + strings.TrimPrefix(nodefs.Volumes, nodefs.Var) + "/" + claim.Spec.VolumeName + "/rows"))
		check(o.t, err)
		var want strings.Builder
		for i := range c.rows {
			fmt.Fprintln(&want, i+1)
		}
		if !strings.HasPrefix(string(data), want.String()) {
			o.t.Fatalf("%s had %d rows, and has %q", c.name, c.rows, data)
		}
	}
	if len(o.promised.removed) > 0 {
		list := o.run("kelp image list")
		check(o.t, none("removed images", slices.DeleteFunc(o.promised.removed, func(ref string) bool { return !strings.Contains(list, ref+" ") })))
		o.promised.removed = nil
	}
	o.runImages()
	// A repair would hide that something was not synced.
	if repairs := o.run("kelp logs containerd | grep -a repair: || true"); repairs != "" {
		o.t.Fatal(repairs)
	}
	name := fmt.Sprint("object-", o.round)
	check(o.t, o.writeObject(ctx, name))
	o.promised.objects = append(o.promised.objects, name)
}

// runImages checks the files of each image that the node must have, without a
// registry. The pod runs on into the next cut: its end would sync the disk.
func (o *outage) runImages() {
	o.t.Helper()
	pod := idlePod(fmt.Sprint("check-", o.round))
	pod.Labels, pod.Spec.HostUsers = map[string]string{"role": "check"}, o.hostUsers()
	check(o.t, o.api.pods.DeleteCollection(o.t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{LabelSelector: "role=check"}))
	for i, ref := range slices.Concat(o.promised.loaded, o.promised.pulled) {
		pod.Spec.InitContainers = append(pod.Spec.InitContainers, corev1.Container{
			Name: fmt.Sprint("image-", i), Image: ref, ImagePullPolicy: corev1.PullNever, Command: []string{"sh", "-c", images.CheckSample},
		})
	}
	o.createPod(pod)
	await(o.t, "each image to run", func() error {
		if err := o.runs(pod.Name); err != nil {
			now, _ := o.api.pods.Get(o.t.Context(), pod.Name, metav1.GetOptions{})
			return fmt.Errorf("%w; %+v", err, now.Status.InitContainerStatuses)
		}
		return nil
	})
}
