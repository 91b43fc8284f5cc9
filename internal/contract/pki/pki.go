// Package pki keeps a cluster's authorities, certificates and keys. The host
// keeps them in a folder that the node can write to, so this package takes nothing
// from there without parsing it.
//
// Keys of the authorities, of service accounts and for encryption are replaced
// only by a Rotation. Every certificate is issued anew when half its life is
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

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/untrusted"
)

const maxFileSize = 64 << 10

// Credentials are what the cluster's administrator needs, as PEM.
type Credentials struct {
	CA, Cert, Key []byte
}

// Ensure creates or renews whatever is missing or due at the time now. data is
// the folder that the node knows as nodefs.Var. It refuses a cluster that has
// been up and has lost a key that a new one cannot replace.
func Ensure(data *os.Root, n *plan.Node, now time.Time) (Credentials, error) {
	s := store{data, now}
	if n.WasUp {
		if err := CheckKeys(data, n); err != nil {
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
		ca, err = s.authority("kelp-"+n.Cluster, nodefs.CACert, nodefs.CAKey)
		return err
	})
	work.Go(func() (err error) {
		frontProxyCA, err = s.authority("kelp-front-proxy", nodefs.FrontProxyCACert, nodefs.FrontProxyCAKey)
		return err
	})
	if n.Shared() {
		// Whoever can have a certificate request approved must not reach etcd.
		work.Go(func() (err error) {
			etcdCA, err = s.authority("kelp-etcd", nodefs.EtcdCACert, nodefs.EtcdCAKey)
			return err
		})
	}
	work.Go(func() error { _, err := s.lastingKey(nodefs.ServiceAccountKey); return err })
	work.Go(s.encryptionKey)
	if err := work.Wait(); err != nil {
		return Credentials{}, err
	}

	var admin pair
	for id, template := range templates(n) {
		work.Go(func() error {
			issuer := ca
			var chain []*x509.Certificate
			switch id {
			case nodefs.APIServer:
				chain = s.endorsements(nodefs.CAKey)
			case nodefs.FrontProxyClient:
				issuer = frontProxyCA
			case nodefs.EtcdPeer:
				issuer = etcdCA
			}
			leaf, err := s.leaf(id.File(), template, issuer, chain...)
			if id == nodefs.Admin {
				admin = leaf
			}
			return err
		})
	}
	if err := work.Wait(); err != nil {
		return Credentials{}, err
	}
	return s.credentials(admin)
}

// ReadAdmin returns the credentials that Ensure last returned.
func ReadAdmin(data *os.Root) (Credentials, error) {
	s := store{data: data}
	_, caErr := s.pair(nodefs.CACert, nodefs.CAKey)
	admin, err := s.pair(nodefs.Admin.File(), nodefs.Admin.File())
	if err := cmp.Or(caErr, err); err != nil {
		return Credentials{}, fmt.Errorf("read the administrator's credentials: %w", err)
	}
	return s.credentials(admin)
}

func (s store) credentials(admin pair) (Credentials, error) {
	authorities, err := s.read(nodefs.CACert)
	return Credentials{CA: certificatesPEM(certificates(authorities)...), Cert: admin.certPEM(), Key: keyPEM(admin.key)}, err
}

// FrontProxyUser is the name under which the API server calls aggregated APIs.
const FrontProxyUser = "front-proxy-client"

// templates are the certificates of a control-plane node.
func templates(n *plan.Node) map[nodefs.Identity]*x509.Certificate {
	const masters = "system:masters"
	own := nodeNames(n.Name, n.Addresses, n.Index)
	apiNames := []string{"localhost", "127.0.0.1", "::1", "kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc." + nodefs.ClusterDomain}
	for _, family := range n.Addresses.Families() {
		apiNames = append(apiNames, family.APIService().String())
	}
	apiNames = slices.Concat(apiNames, own, n.Config.APIServer.Names)

	all := nodeTemplates(n.Name, n.Addresses, n.Index)
	if n.Shared() {
		apiNames = append(apiNames, n.Member.API.Addr().String())
		peer := server("etcd", own)
		peer.ExtKeyUsage = append(peer.ExtKeyUsage, x509.ExtKeyUsageClientAuth)
		all[nodefs.EtcdPeer] = peer
	}
	all[nodefs.APIServer] = server("kube-apiserver", apiNames)
	all[nodefs.Admin] = client(nodefs.AdminUser, masters)
	all[nodefs.KubeletClient] = client("kube-apiserver-kubelet-client", masters)
	all[nodefs.FrontProxyClient] = client(FrontProxyUser)
	all[nodefs.ControllerManager] = client("system:kube-controller-manager")
	all[nodefs.Scheduler] = client("system:kube-scheduler")
	return all
}

// nodeTemplates are the certificates that every node has.
func nodeTemplates(name string, addresses addrs.Plan, index int) map[nodefs.Identity]*x509.Certificate {
	return map[nodefs.Identity]*x509.Certificate{
		nodefs.KubeletServer: server(name, nodeNames(name, addresses, index)),
		nodefs.Kubelet:       kubelet(name),
		nodefs.KubeProxy:     client("system:kube-proxy"),
		nodefs.NodeAddons:    client(nodefs.NodeAddonsUser+name, nodefs.NodeAddonsGroup),
	}
}

func kubelet(name string) *x509.Certificate { return client(nodefs.KubeletUser+name, "system:nodes") }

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

func relative(path string) string { return strings.TrimPrefix(path, nodefs.Var+"/") }

func (s store) makeFolder() error {
	if err := s.data.MkdirAll(relative(nodefs.Data), 0o755); err != nil {
		return err
	}
	return s.data.MkdirAll(relative(nodefs.PKI), 0o700)
}

func (s store) read(path string) ([]byte, error) {
	return untrusted.ReadFile(s.data, relative(path), maxFileSize)
}

func (s store) write(path string, content []byte) error {
	return atomicfile.WriteIn(s.data, relative(path), content, 0o600)
}

// damaged is the error for a key of a cluster that has never been up.
func (s store) damaged(path string, err error) error {
	return fmt.Errorf("the key %s/%s is damaged (%w); restore it from a backup, or delete the cluster", s.data.Name(), relative(path), err)
}

func newEncryptionKey() []byte {
	key := make([]byte, 32)
	_, _ = rand.Read(key)
	return base64.StdEncoding.AppendEncode(nil, key)
}

func (s store) encryptionKey() error {
	if err := s.checkFile(nodefs.EncryptionKey); errors.Is(err, fs.ErrNotExist) {
		return s.write(nodefs.EncryptionKey, newEncryptionKey())
	} else if err != nil {
		return s.damaged(nodefs.EncryptionKey, err)
	}
	return nil
}
