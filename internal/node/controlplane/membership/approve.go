package membership

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	bootstrapapi "k8s.io/cluster-bootstrap/token/api"
	bootstraputil "k8s.io/cluster-bootstrap/token/util"
	bootstrapsecrets "k8s.io/cluster-bootstrap/util/secrets"
	"k8s.io/klog/v2"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component/client"
)

// Approve answers joiners' certificate requests until ctx ends. Only one may run
// in a cluster, since it hands out addresses.
func Approve(ctx context.Context, n *plan.Node, api kubernetes.Interface) error {
	const retryEvery = 5 * time.Second
	requests := informers.NewSharedInformerFactory(api, retryEvery).Certificates().V1().CertificateSigningRequests().Informer()
	return client.Reconcile(ctx, requests, "answer a node that wants to join", func(r *certificatesv1.CertificateSigningRequest) error {
		if !awaitsAnswer(r) {
			return nil
		}
		return answer(ctx, n, api, r.DeepCopy())
	})
}

// awaitsAnswer reports whether r is a joiner's, and undecided.
func awaitsAnswer(r *certificatesv1.CertificateSigningRequest) bool {
	return len(r.Status.Conditions) == 0 && r.Spec.SignerName == certificatesv1.KubeAPIServerClientKubeletSignerName &&
		(slices.Contains(r.Spec.Groups, member.WorkerTokens) || slices.Contains(r.Spec.Groups, member.ControlPlaneTokens))
}

func answer(ctx context.Context, n *plan.Node, api kubernetes.Interface, r *certificatesv1.CertificateSigningRequest) error {
	// No cache, which might lack the node that was admitted last.
	nodes, err := api.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	// The API server goes on accepting a token for ten seconds after its end.
	token := bootstraputil.BootstrapTokenSecretName(strings.TrimPrefix(r.Spec.Username, bootstrapapi.BootstrapUserPrefix))
	secret, err := api.CoreV1().Secrets(metav1.NamespaceSystem).Get(ctx, token, metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	ended := err != nil || bootstrapsecrets.HasExpired(secret, time.Now())
	verdict := certificatesv1.CertificateSigningRequestCondition{Type: certificatesv1.CertificateApproved, Status: corev1.ConditionTrue, Reason: "KelpJoin"}
	joiner, err := applicant(r)
	var node *corev1.Node
	if ended {
		err = fmt.Errorf("the token %s has expired, or was revoked; get a new one with kelp token create", strings.TrimPrefix(token, bootstrapapi.BootstrapTokenSecretPrefix))
	} else if err == nil {
		node, err = admit(n, joiner, nodes.Items)
	}
	if err != nil {
		verdict.Type, verdict.Message = certificatesv1.CertificateDenied, err.Error()
	} else if node != nil {
		if node.UID == "" {
			_, err = api.CoreV1().Nodes().Create(ctx, node, metav1.CreateOptions{})
		} else {
			_, err = api.CoreV1().Nodes().Update(ctx, node, metav1.UpdateOptions{})
		}
		if err != nil {
			return err
		}
	}
	klog.InfoS("A node asked to join", "node", joiner.Name, "token", r.Spec.Username, "verdict", verdict.Type, "cause", verdict.Message)
	r.Status.Conditions = append(r.Status.Conditions, verdict)
	_, err = api.CertificatesV1().CertificateSigningRequests().UpdateApproval(ctx, r.Name, r, metav1.UpdateOptions{})
	return err
}

// applicant reads what a request asks to be, if its token allows that.
func applicant(r *certificatesv1.CertificateSigningRequest) (m member.Member, err error) {
	if m.Name, m.Identity, err = pki.ReadKubeletRequest(r.Spec.Request); err != nil {
		return m, err
	}
	var a member.Application
	if err := json.Unmarshal([]byte(r.Annotations[member.ApplicationAnnotation]), &a); err != nil || !a.Endpoint.IsValid() || a.MeshKey == (member.Key{}) {
		return m, errors.New("version mismatch: the cluster cannot read the node's application; use the same kelp on both")
	}
	m.MeshKey, m.Endpoint, m.API = a.MeshKey, a.Endpoint, a.API
	if faults := validation.IsDNS1123Label(m.Name); len(faults) > 0 {
		return m, fmt.Errorf("its name is none: %s", strings.Join(faults, "; "))
	} else if m.ControlPlane() && !slices.Contains(r.Spec.Groups, member.ControlPlaneTokens) {
		return m, errors.New("the token is for workers; a control-plane node needs one from kelp token create --control-plane")
	} else if m.ControlPlane() {
		return m, checkKeysFit(a)
	}
	return m, nil
}

// checkKeysFit fails if a new control-plane node could not use the cluster's keys.
func checkKeysFit(a member.Application) error {
	if _, err := os.Lstat(nodefs.Rotation); err == nil {
		return pki.ErrRotating
	} else if ca, _ := os.ReadFile(nodefs.CACert); pki.IsRotated(ca) && !a.KnowsRotation {
		return errors.New("version mismatch: the cluster's keys have been replaced, and the node's kelp is too old to use them; upgrade it")
	}
	return nil
}

// admit returns the Node that makes joiner a member, or nil if it is one. own is
// the deciding node.
func admit(own *plan.Node, joiner member.Member, nodes []corev1.Node) (*corev1.Node, error) {
	switch local := joiner.Endpoint.Addr().IsLoopback(); {
	case own.Shared() && local:
		return nil, errors.New("other hosts could not reach it on loopback; leave out --advertise-address, or give another")
	case !own.Shared() && (!local || joiner.ControlPlane()):
		return nil, errors.New("the cluster takes only workers on its own loopback; start it with --advertise-address")
	}
	// Index 0 is the first node's for good.
	taken := map[int]bool{0: true, own.Index: true}
	admitted := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: joiner.Name, Annotations: map[string]string{}}}
	for _, node := range nodes {
		m, isMember := member.FromNode(node.Name, node.Annotations)
		switch {
		case isMember && m.Name == joiner.Name && m.Identity == joiner.Identity:
			return nil, nil
		case m.Name == joiner.Name && !isMember && node.Annotations[member.VacantAnnotation] != "":
			admitted = node.DeepCopy()
		case m.Name == joiner.Name:
			return nil, fmt.Errorf("it has a node called %s; pick another name with --name, or run kubectl delete node %[1]s if that one is gone", m.Name)
		case isMember && (m.Identity == joiner.Identity || m.MeshKey == joiner.MeshKey):
			return nil, fmt.Errorf("its key is that of the node %s", m.Name)
		case isMember:
			taken[m.Index] = true
		}
	}
	// This node may not have marked its own object yet.
	if joiner.Name == own.Name || joiner.MeshKey == own.Member.MeshKey {
		return nil, fmt.Errorf("its name or key is that of the node %s", own.Name)
	}
	// Gaps are filled last, since a deleted node's pods keep their addresses a while.
	if joiner.Index = slices.Max(slices.Collect(maps.Keys(taken))) + 1; joiner.Index >= own.Addresses.MaxNodes() {
		for joiner.Index = 0; taken[joiner.Index]; {
			joiner.Index++
		}
	}
	if joiner.Index >= own.Addresses.MaxNodes() {
		return nil, fmt.Errorf("the cluster's address ranges hold only %d nodes", own.Addresses.MaxNodes())
	}
	pods := PodCIDRs(own.Addresses, joiner.Index)
	admitted.Spec.PodCIDR, admitted.Spec.PodCIDRs = pods[0], pods
	maps.Copy(admitted.Annotations, joiner.Annotations())
	return admitted, nil
}

// PodCIDRs are the slices of the pod range that a Node with this index has.
func PodCIDRs(addresses addrs.Plan, index int) (cidrs []string) {
	for _, family := range addresses.Families() {
		cidrs = append(cidrs, family.PodSlice(index).String())
	}
	return cidrs
}
