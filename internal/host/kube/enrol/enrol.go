// Package enrol gets a node its place in a cluster that kelp did not make: a
// kubelet's certificate, by upstream's TLS bootstrap, and the settings of that
// cluster's network. It runs on the host before the node exists, so a refusal
// comes at once and leaves nothing behind.
package enrol

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"kelp/internal/contract/mixed"
	"kelp/internal/contract/mixed/mixedapi"
	"kelp/internal/host/join"
)

// answerTime bounds the wait for a server that may not be there.
const answerTime = 20 * time.Second

// Main answers the mixed.Request on in with mixed.Reports on out.
func Main(ctx context.Context, in io.Reader, out io.Writer) error {
	klog.LogToStderr(false)
	klog.SetOutput(io.Discard)
	request, err := mixed.RequestFormat.Read(in)
	if err != nil {
		return fmt.Errorf("this command is started by kelp join: %w", err)
	}
	// If a note cannot be written, neither can the last report.
	enrolment, err := enrol(ctx, request, func(text string) { _ = mixed.ReportFormat.Write(out, mixed.Report{Note: text}) })
	if err != nil {
		return mixed.ReportFormat.Write(out, mixed.Report{Failure: err.Error()})
	}
	return mixed.ReportFormat.Write(out, mixed.Report{Enrolment: enrolment})
}

func enrol(ctx context.Context, r mixed.Request, note func(string)) (*mixed.Enrolment, error) {
	bootstrap, err := readKubeconfig(r.Kubeconfig, r.Path)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", r.Path, err)
	}
	e := &mixed.Enrolment{Cluster: mixed.Cluster{Server: bootstrap.Host, ServerName: bootstrap.ServerName, CA: bootstrap.CAData}}
	if _, err := join.Place(ctx, e.Cluster, r.Config); err != nil {
		return nil, err
	}
	api, err := kubernetes.NewForConfig(bootstrap)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", r.Path, err)
	}
	if err := mixedapi.CheckVersion(ctx, api); err != nil {
		return nil, explain(err, r.Path, bootstrap.Host)
	}
	if e.Credential, err = requestCertificate(ctx, api, r.Name, note); err != nil {
		return nil, explain(err, r.Path, bootstrap.Host)
	}

	node := rest.AnonymousClientConfig(bootstrap)
	node.CertData, node.KeyData, node.Timeout = e.Credential, e.Credential, answerTime
	if api, err = kubernetes.NewForConfig(node); err != nil {
		return nil, fmt.Errorf("use the certificate that the cluster issued: %w", err)
	}
	if err := checkName(ctx, api, r); err != nil {
		return nil, err
	}
	if err := mixedapi.CheckNetworkRights(ctx, api, r.Name); err != nil {
		return nil, err
	}
	seen, err := survey(ctx, api)
	if err != nil {
		return nil, err
	}
	return e, seen.settle(&e.Cluster, r.Config, note)
}

// checkName keeps the node from taking another's place, which the cluster would allow.
func checkName(ctx context.Context, api kubernetes.Interface, r mixed.Request) error {
	node, err := api.CoreV1().Nodes().Get(ctx, r.Name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return nil
	case err != nil:
		return fmt.Errorf("look for the Node %s: %w", r.Name, err)
	}
	if r.MachineID == "" || node.Status.NodeInfo.MachineID != r.MachineID {
		return fmt.Errorf("the cluster already has a node called %s; choose another with --name, or if that one is gone, have its administrator run: kubectl delete node %[1]s", r.Name)
	}
	return nil
}

// explain names the cause of a failure to use the bootstrap kubeconfig at path.
func explain(err error, path, server string) error {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, unreachable := errors.AsType[interface {
		error
		Timeout() bool
	}](err)
	switch {
	case apierrors.IsUnauthorized(err):
		return fmt.Errorf("%s does not accept the credentials in %s: they are wrong, or have expired; ask the cluster's administrator for a new bootstrap token", server, path)
	case apierrors.IsForbidden(err):
		return fmt.Errorf("the credentials in %s may not ask for a node's certificate: %w; they need the ClusterRole system:node-bootstrapper", path, err)
	case untrusted:
		return fmt.Errorf("the certificate of %s does not fit the authority and the name in %s: %w", server, path, err)
	case unreachable:
		return fmt.Errorf("cannot reach the API server that %s names: %w", path, err)
	}
	return err
}
