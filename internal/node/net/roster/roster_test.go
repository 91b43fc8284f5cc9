package roster

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kelp/internal/contract/member"
)

func TestMembersAreTheLivingOldestFirst(t *testing.T) {
	node := func(name string, created int64) *corev1.Node {
		return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, CreationTimestamp: metav1.Unix(created, 0), Annotations: member.Member{}.Annotations()}}
	}
	foreign, leaving := node("foreign", 1), node("leaving", 1)
	foreign.Annotations, leaving.DeletionTimestamp = nil, new(metav1.Unix(4, 0))
	got := membersOf([]*corev1.Node{node("young", 3), foreign, leaving, node("old", 2)})
	if want := []member.Member{{Name: "old"}, {Name: "young"}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
