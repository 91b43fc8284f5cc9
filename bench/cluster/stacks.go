package main

import (
	"bytes"
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/keyutil"

	"kelp/bench/kube"
	"kelp/test/testca"
	"kelp/test/testhost"
)

// A stack is one way to run Kubernetes, installed for a user.
type stack interface {
	// up starts the named cluster, which may be new, and returns once its API can be used.
	up(ctx context.Context, cluster string) (*typedcorev1.CoreV1Client, error)
	// down stops the cluster that runs.
	down(ctx context.Context) error
	// folder is where the named cluster keeps its state.
	folder(cluster string) string
}

type kelpStack struct {
	user    *testhost.User
	running string
}

func (l *lab) installKelp(user *testhost.User) (stack, error) {
	config := fmt.Sprintf("apiVersion: kelp/v1\nimages: {registries: {%q: {plainHTTP: true}}}\n", l.registry.Plain)
	return &kelpStack{user: user}, errors.Join(user.Install(l.Kelp, "kelp"), user.WriteFile("kelp.yaml", config, 0o644))
}

func (k *kelpStack) up(ctx context.Context, cluster string) (*typedcorev1.CoreV1Client, error) {
	k.running = cluster
	kubeconfig, err := k.user.Run(ctx, "sh", "-ec", "kelp up --name $0 --config kelp.yaml >&2; kelp kubeconfig --name $0", cluster)
	if err != nil {
		return nil, err
	}
	return kube.Connect(k.user, kubeconfig)
}

func (k *kelpStack) down(ctx context.Context) error {
	_, err := k.user.Run(ctx, "kelp", "down", "--name", k.running)
	return err
}

func (k *kelpStack) folder(cluster string) string {
	return k.user.Path(".local/share/kelp/clusters/" + cluster)
}

//go:embed stock.sh
var stockScript string

type stockStack struct {
	user                        *testhost.User
	registry, kubeconfig, slirp string
	running                     *testhost.Cmd
	input                       io.WriteCloser
}

// installStock also makes the credentials, which kelp does within its start.
func (l *lab) installStock(ctx context.Context, user *testhost.User) (stack, error) {
	cert, certErr := testca.Issue("127.0.0.1")
	key, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err := errors.Join(certErr, err); err != nil {
		return nil, err
	}
	const name = "stock"
	token := rand.Text()
	kubeconfig, err := clientcmd.Write(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: "https://127.0.0.1:6443", CertificateAuthorityData: []byte(cert.CA)}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {Token: token}},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	})
	errs := []error{
		err,
		user.Host.OfferTun(ctx),
		user.WriteFile("stock.sh", stockScript, 0o755),
		user.WriteFile("kubeconfig", string(kubeconfig), 0o600),
		user.WriteFile("tokens.csv", token+",admin,admin,system:masters\n", 0o600),
		user.WriteFile("tokens.key", string(key), 0o600),
		user.WriteFile("tls.crt", cert.Cert, 0o600),
		user.WriteFile("tls.key", cert.Key, 0o600),
		user.Install(filepath.Join(l.payload, "bin/runc"), "runc"),
		user.Install(l.peerBin+"rootlesskit", "rootlesskit"),
	}
	programs, err := os.ReadDir(filepath.Join(l.stock, "bin"))
	for _, p := range programs {
		errs = append(errs, user.Install(filepath.Join(l.stock, "bin", p.Name()), p.Name()))
	}
	return &stockStack{user: user, registry: l.registry.Plain, kubeconfig: string(kubeconfig), slirp: l.peerBin + "slirp4netns"}, errors.Join(append(errs, err)...)
}

func (s *stockStack) up(ctx context.Context, cluster string) (*typedcorev1.CoreV1Client, error) {
	api, err := kube.Connect(s.user, s.kubeconfig)
	if err != nil {
		return nil, err
	}
	// It outlives this call, and ends with its host at the latest.
	cmd := s.user.Command(context.WithoutCancel(ctx), "rootlesskit", "--net=slirp4netns", "--slirp4netns-binary="+s.slirp,
		"--port-driver=builtin", "--source-ip-transparent=false", "--publish=127.0.0.1:6443:6443/tcp",
		"--copy-up=/etc", "--copy-up=/run", "--pidns", "--cgroupns", "./stock.sh", s.folder(cluster), s.registry)
	var log bytes.Buffer
	cmd.Stderr = &log
	if s.input, err = cmd.StdinPipe(); err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, err
	}
	s.running = cmd
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		err := cmd.Wait()
		cancel(fmt.Errorf("the stock stack ended (%v): %s", err, &log))
	}()
	if err := kube.Retry(ctx, func() error { return api.RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error() }); err != nil {
		return nil, err
	}
	_, err = io.WriteString(s.input, "ready\n")
	return api, err
}

func (s *stockStack) folder(cluster string) string { return s.user.Path("stock/" + cluster) }

func (s *stockStack) down(context.Context) error {
	return errors.Join(s.input.Close(), s.running.Wait())
}
