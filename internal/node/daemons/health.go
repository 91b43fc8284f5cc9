package daemons

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"kelp/internal/contract/plan"
	"kelp/internal/node/addon/dns"
	"kelp/internal/sys/health"
	"kelp/internal/sys/ready"
)

// addChecks has kelp status look at what the start waited for.
func addChecks(n *plan.Node, api kubernetes.Interface, supervisor *ready.Pipe) {
	supervisor.AddCheck("the API server", func(ctx context.Context) health.Report {
		node, err := api.CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{})
		if err != nil {
			return health.Problem("the node cannot read its Node: %v", err)
		}
		r := judgeNode(node)
		if !n.Role.IsMixed() {
			if err := checkNamespace(ctx, api); err != nil {
				r.Add(health.Problem("the default namespace cannot take a pod: %v", err))
			}
		}
		return r
	})
	if !n.Role.IsMixed() {
		supervisor.AddCheck("cluster DNS", func(ctx context.Context) health.Report {
			// It allows a longer wait the longer ago this is.
			if err := dns.Check(ctx, n, time.Time{}); err != nil {
				return health.Problem("cluster DNS does not work: %v", err)
			}
			return health.Report{}
		})
	}
}

// conditionTaints are those that follow a Node's conditions. Any other is the user's.
var conditionTaints = []string{
	corev1.TaintNodeNotReady, corev1.TaintNodeUnreachable, corev1.TaintNodeNetworkUnavailable,
	corev1.TaintNodeDiskPressure, corev1.TaintNodeMemoryPressure, corev1.TaintNodePIDPressure,
}

// judgeNode says what keeps new pods off a node.
func judgeNode(node *corev1.Node) (r health.Report) {
	for _, c := range node.Status.Conditions {
		holds := c.Status == corev1.ConditionTrue
		switch c.Type {
		case corev1.NodeReady:
			if !holds {
				r.Add(health.Problem("the node is not ready: %s", c.Message))
			}
		case corev1.NodeDiskPressure, corev1.NodeMemoryPressure, corev1.NodePIDPressure:
			if holds {
				r.Add(health.Problem("the node reports %s, and turns pods away until that has been over for a while, by default five minutes", c.Type))
			}
		}
	}
	explained := len(r.Problems) > 0
	for _, taint := range node.Spec.Taints {
		text := fmt.Sprintf("the node has the taint %s, which keeps most pods off it; see kubectl describe node %s", taint.Key, node.Name)
		switch {
		case taint.Effect == corev1.TaintEffectPreferNoSchedule:
		case !slices.Contains(conditionTaints, taint.Key):
			r.Warnings = append(r.Warnings, text)
		case !explained && taint.Effect == corev1.TaintEffectNoSchedule:
			r.Problems = append(r.Problems, text)
		}
	}
	return r
}
