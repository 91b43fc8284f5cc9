package connect

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"

	"kelp/internal/contract/connect"
	"kelp/internal/node/net/cni"
)

// handoverTime is how long a program waits for the last one that served its Service, which may just have ended.
const handoverTime = 2 * time.Second

func errServed(service, node string) error {
	return fmt.Errorf("--serve: another program serves %s, on the host of the node %s; end that one first", service, node)
}

// prepareToServe gives a's program the Service's ports, and the labels of its pods.
func (c *controller) prepareToServe(ctx context.Context, a cni.Attachment, name string) error {
	admin, err := c.admin()
	if err != nil {
		return err
	}
	service, err := admin.CoreV1().Services(a.Namespace).Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return fmt.Errorf("--serve: the namespace %s has no Service %q", a.Namespace, name)
	} else if err != nil {
		return fmt.Errorf("--serve: %w", err)
	} else if err := checkServable(service); err != nil {
		return fmt.Errorf("--serve: %w", err)
	} else if !c.isReady(c.node.Name) {
		return fmt.Errorf("--serve: the node %s is not ready; kelp status says why", c.node.Name)
	}
	for deadline := time.Now().Add(handoverTime); ; time.Sleep(2 * pause) {
		list, err := admin.DiscoveryV1().EndpointSlices(a.Namespace).List(ctx, metav1.ListOptions{LabelSelector: discoveryv1.LabelServiceName + "=" + name})
		if err != nil {
			return fmt.Errorf("--serve: %w", err)
		}
		i := slices.IndexFunc(list.Items, func(s discoveryv1.EndpointSlice) bool { return isProgram(&s) })
		if i < 0 {
			*a.Program = programFor(service, list.Items, a.Program.Labels)
			return nil
		} else if time.Now().After(deadline) {
			return errServed(name, list.Items[i].Annotations[nodeAnnotation])
		}
	}
}

func checkServable(s *corev1.Service) error {
	switch {
	case s.Namespace == metav1.NamespaceDefault && s.Name == "kubernetes":
		return errors.New("the Service kubernetes is the API's own")
	case s.Spec.Type == corev1.ServiceTypeExternalName:
		return fmt.Errorf("%s is of type ExternalName, which has no endpoints", s.Name)
	case len(s.Spec.Ports) == 0 || len(s.Spec.Ports) > connect.MaxPorts:
		return fmt.Errorf("%s has %d ports, and a program can serve from 1 to %d", s.Name, len(s.Spec.Ports), connect.MaxPorts)
	}
	return nil
}

// programFor describes a program that stands in for the pods of a Service, which has these slices.
func programFor(s *corev1.Service, existing []discoveryv1.EndpointSlice, moreLabels labels.Set) cni.Program {
	p := cni.Program{Service: s.Name, Labels: labels.Merge(s.Spec.Selector, moreLabels)}
	for _, family := range s.Spec.IPFamilies {
		p.Families = append(p.Families, string(family))
	}
	for _, port := range s.Spec.Ports {
		served := cni.ServicePort{Name: port.Name, TargetName: port.TargetPort.StrVal, AppProtocol: port.AppProtocol}
		served.Port = connect.Port{Number: uint16(targetPort(port, existing)), Protocol: string(port.Protocol)}
		p.Ports = append(p.Ports, served)
	}
	return p
}

// targetPort is the number at which the Service's pods listen. A name that no pod has
// given a number means the Service's own port.
func targetPort(port corev1.ServicePort, existing []discoveryv1.EndpointSlice) int32 {
	if port.TargetPort.Type == intstr.Int {
		return port.TargetPort.IntVal
	}
	for _, slice := range existing {
		for _, p := range slice.Ports {
			if p.Name != nil && *p.Name == port.Name && p.Port != nil {
				return *p.Port
			}
		}
	}
	return port.Port
}

// servesHere reports whether a program of this node serves the Service.
func servesHere(namespace, service string) (bool, error) {
	programs, err := cni.NodeState.Programs()
	return service != "" && slices.ContainsFunc(programs, func(a cni.Attachment) bool {
		return a.Namespace == namespace && a.Program.Service == service
	}), err
}
