// Package pki keeps a cluster's authorities, certificates and keys. It runs on
// the host, in a folder that the node can write to, so it takes nothing from
// there without parsing it.
//
// Keys of the authorities, of service accounts and for encryption are made once
// and never replaced. Every certificate is issued anew when half its life is
// over, the authorities' own included; the components reload theirs.
package pki

import (
	"cmp"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"kelp/internal/atomicfile"
	"kelp/internal/layout"
	"kelp/internal/net/addrs"
	"kelp/internal/plan"
	"kelp/internal/untrusted"
)

const maxFileSize = 64 << 10

// Credentials are what the cluster's administrator needs, as PEM.
type Credentials struct {
	CA, Cert, Key []byte
}

// Ensure creates or renews whatever is missing or due at the time now. data is
// the folder that the node knows as layout.Var. It refuses a cluster that has
// been up and has lost a key that a new one cannot replace.
func Ensure(data *os.Root, n *plan.Node, now time.Time) (Credentials, error) {
	s := store{data, now}
	if n.WasUp {
		if err := s.checkKept(); err != nil {
			return Credentials{}, err
		}
	}
	if err := s.makeFolder(); err != nil {
		return Credentials{}, err
	}
	// Each file is synced, so they are written side by side.
	var ca, frontProxyCA, etcdCA pair
	var work errgroup.Group
	work.Go(func() (err error) {
		ca, err = s.authority("kelp-"+n.Cluster, layout.CACert, layout.CAKey)
		return err
	})
	work.Go(func() (err error) {
		frontProxyCA, err = s.authority("kelp-front-proxy", layout.FrontProxyCACert, layout.FrontProxyCAKey)
		return err
	})
	if n.Shared() {
		// Whoever can have a certificate request approved must not reach etcd.
		work.Go(func() (err error) {
			etcdCA, err = s.authority("kelp-etcd", layout.EtcdCACert, layout.EtcdCAKey)
			return err
		})
	}
	work.Go(func() error { _, err := s.lastingKey(layout.ServiceAccountKey); return err })
	work.Go(s.encryptionKey)
	if err := work.Wait(); err != nil {
		return Credentials{}, err
	}

	var admin pair
	for id, template := range templates(n) {
		work.Go(func() error {
			issuer := ca
			switch id {
			case layout.FrontProxyClient:
				issuer = frontProxyCA
			case layout.EtcdPeer:
				issuer = etcdCA
			}
			leaf, err := s.leaf(id.File(), template, issuer)
			if id == layout.Admin {
				admin = leaf
			}
			return err
		})
	}
	if err := work.Wait(); err != nil {
		return Credentials{}, err
	}
	return credentials(ca, admin), nil
}

// ReadAdmin returns the credentials that Ensure last returned.
func ReadAdmin(data *os.Root) (Credentials, error) {
	s := store{data: data}
	ca, caErr := s.pair(layout.CACert, layout.CAKey)
	admin, err := s.pair(layout.Admin.File(), layout.Admin.File())
	if err := cmp.Or(caErr, err); err != nil {
		return Credentials{}, fmt.Errorf("read the administrator's credentials: %w", err)
	}
	return credentials(ca, admin), nil
}

func credentials(ca, admin pair) Credentials {
	return Credentials{CA: ca.certPEM(), Cert: admin.certPEM(), Key: keyPEM(admin.key)}
}

// FrontProxyUser is the name under which the API server calls aggregated APIs.
const FrontProxyUser = "front-proxy-client"

// templates are the certificates of a control-plane node.
func templates(n *plan.Node) map[layout.Identity]*x509.Certificate {
	const masters = "system:masters"
	own := nodeNames(n.Name, n.Addresses, n.Index)
	apiNames := []string{"localhost", "127.0.0.1", "::1", "kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc." + layout.ClusterDomain}
	for _, family := range n.Addresses.Families() {
		apiNames = append(apiNames, family.APIService().String())
	}
	apiNames = slices.Concat(apiNames, own, n.Config.APIServer.Names)

	all := nodeTemplates(n.Name, n.Addresses, n.Index)
	if n.Shared() {
		apiNames = append(apiNames, n.Member.API.Addr().String())
		peer := server("etcd", own)
		peer.ExtKeyUsage = append(peer.ExtKeyUsage, x509.ExtKeyUsageClientAuth)
		all[layout.EtcdPeer] = peer
	}
	all[layout.APIServer] = server("kube-apiserver", apiNames)
	all[layout.Admin] = client(layout.AdminUser, masters)
	all[layout.KubeletClient] = client("kube-apiserver-kubelet-client", masters)
	all[layout.FrontProxyClient] = client(FrontProxyUser)
	all[layout.ControllerManager] = client("system:kube-controller-manager")
	all[layout.Scheduler] = client("system:kube-scheduler")
	return all
}

// nodeTemplates are the certificates that every node has.
func nodeTemplates(name string, addresses addrs.Plan, index int) map[layout.Identity]*x509.Certificate {
	return map[layout.Identity]*x509.Certificate{
		layout.KubeletServer: server(name, nodeNames(name, addresses, index)),
		layout.Kubelet:       kubelet(name),
		layout.KubeProxy:     client("system:kube-proxy"),
		layout.NodeAddons:    client(layout.NodeAddonsUser+name, layout.NodeAddonsGroup),
	}
}

func kubelet(name string) *x509.Certificate { return client(layout.KubeletUser+name, "system:nodes") }

func nodeNames(name string, addresses addrs.Plan, index int) []string {
	names := []string{name}
	for _, family := range addresses.Families() {
		names = append(names, family.Node(index).String())
	}
	return names
}

func client(user string, groups ...string) *x509.Certificate {
	return &x509.Certificate{
		Subject:     pkix.Name{CommonName: user, Organization: groups},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}
}

func server(name string, names []string) *x509.Certificate {
	c := &x509.Certificate{
		Subject:     pkix.Name{CommonName: name},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	for _, name := range names {
		if addr, err := netip.ParseAddr(name); err == nil {
			c.IPAddresses = append(c.IPAddresses, addr.AsSlice())
		} else {
			c.DNSNames = append(c.DNSNames, name)
		}
	}
	return c
}

// store reads and writes files by their path in the node.
type store struct {
	data *os.Root
	now  time.Time
}

func relative(path string) string { return strings.TrimPrefix(path, layout.Var+"/") }

func (s store) makeFolder() error {
	if err := s.data.MkdirAll(relative(layout.Data), 0o755); err != nil {
		return err
	}
	return s.data.MkdirAll(relative(layout.PKI), 0o700)
}

func (s store) read(path string) ([]byte, error) {
	return untrusted.ReadFile(s.data, relative(path), maxFileSize)
}

func (s store) write(path string, content []byte) error {
	return atomicfile.WriteIn(s.data, relative(path), content, 0o600)
}

// checkKept looks for the keys on which stored objects and issued credentials
// depend. A cluster has had them since its first start; etcd's may come later.
func (s store) checkKept() error {
	for _, key := range []struct{ path, cost string }{
		{layout.EncryptionKey, "no Secret could be read"},
		{layout.CAKey, "no kubeconfig, pod or other node would trust the cluster"},
		{layout.ServiceAccountKey, "no service account's token would be valid"},
	} {
		if _, err := s.read(key.path); errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("the key %s/%s is missing, and with a new one %s; restore it from a backup, or delete the cluster", s.data.Name(), relative(key.path), key.cost)
		}
	}
	return nil
}

// damaged is the error for a key that a new one cannot replace.
func (s store) damaged(path string, err error) error {
	return fmt.Errorf("the key %s/%s is damaged (%w); restore it from a backup, or delete the cluster", s.data.Name(), relative(path), err)
}

func (s store) encryptionKey() error {
	text, err := s.read(layout.EncryptionKey)
	if errors.Is(err, fs.ErrNotExist) {
		key := make([]byte, 32)
		_, _ = rand.Read(key)
		return s.write(layout.EncryptionKey, base64.StdEncoding.AppendEncode(nil, key))
	} else if err != nil {
		return s.damaged(layout.EncryptionKey, err)
	}
	if key, err := base64.StdEncoding.AppendDecode(nil, text); err != nil || len(key) != 32 {
		return s.damaged(layout.EncryptionKey, errors.New("not 32 bytes in base64"))
	}
	return nil
}
