package mixedapi

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func nodeOf(p Peer) *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Annotations: p.Annotations()}, Spec: corev1.NodeSpec{PodCIDRs: []string{p.Slice.String()}}}
}

func FuzzReadPeer(f *testing.F) {
	f.Add(`{"VNI":1,"VtepMAC":"02:00:00:00:00:01"}`, "192.0.2.1", "10.8.1.0/24")
	f.Add(`{"VtepMAC":"0200.0000.0001"}`, "192.0.2.1", "10.8.1.7/24")
	f.Add(`null`, "::ffff:192.0.2.1", "fd00::/64")
	f.Fuzz(func(t *testing.T, data, address, slice string) {
		node := nodeOf(Peer{})
		node.Annotations[dataAnnotation], node.Annotations[addressAnnotation], node.Spec.PodCIDRs[0] = data, address, slice
		if p, err := ReadPeer(node); err == nil {
			if again, err := ReadPeer(nodeOf(p)); err != nil || again != p {
				t.Errorf("%v reads back as %v, %v", p, again, err)
			}
		}
	})
}
