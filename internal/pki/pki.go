// Package pki keeps a cluster's authorities, certificates and keys. It runs on
// the host, in a folder that the node can write to, so it takes nothing from
// there without parsing it.
//
// Keys of the authorities, of service accounts and for encryption are made once
// and never replaced. Every certificate is issued anew when half its life is
// over, the authorities' own included; the components reload theirs.
package pki

import (
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"kelp/internal/atomicfile"
	"kelp/internal/layout"
	"kelp/internal/plan"
	"kelp/internal/untrusted"
)

const maxFileSize = 64 << 10

// Credentials are what the cluster's administrator needs, as PEM.
type Credentials struct {
	CA, Cert, Key []byte
}

// Ensure creates or renews whatever is missing or due at the time now. data is
// the folder that the node knows as layout.Var.
func Ensure(data *os.Root, n *plan.Node, now time.Time) (Credentials, error) {
	s := store{data, now}
	if err := data.MkdirAll(relative(layout.Data), 0o755); err != nil {
		return Credentials{}, err
	}
	if err := data.MkdirAll(relative(layout.PKI), 0o700); err != nil {
		return Credentials{}, err
	}
	// Each file is synced, so they are written side by side.
	var ca, frontProxyCA pair
	var work errgroup.Group
	work.Go(func() (err error) {
		ca, err = s.authority("kelp-"+n.Cluster, layout.CACert, layout.CAKey)
		return err
	})
	work.Go(func() (err error) {
		frontProxyCA, err = s.authority("kelp-front-proxy", layout.FrontProxyCACert, layout.FrontProxyCAKey)
		return err
	})
	work.Go(func() error { _, err := s.lastingKey(layout.ServiceAccountKey); return err })
	work.Go(s.encryptionKey)
	if err := work.Wait(); err != nil {
		return Credentials{}, err
	}

	var admin pair
	for id, template := range templates(n) {
		work.Go(func() error {
			issuer := ca
			if id == layout.FrontProxyClient {
				issuer = frontProxyCA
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
	return Credentials{CA: ca.certPEM(), Cert: admin.certPEM(), Key: keyPEM(admin.key)}, nil
}

// FrontProxyUser is the name under which the API server calls aggregated APIs.
const FrontProxyUser = "front-proxy-client"

func templates(n *plan.Node) map[layout.Identity]*x509.Certificate {
	const masters = "system:masters"
	nodeNames := []string{n.Name}
	apiNames := []string{"localhost", "127.0.0.1", "::1", "kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc." + layout.ClusterDomain}
	for _, family := range n.Addresses.Families() {
		nodeNames = append(nodeNames, family.Node(n.Index).String())
		apiNames = append(apiNames, family.APIService().String())
	}
	apiNames = append(append(apiNames, nodeNames...), n.Config.APIServer.Names...)
	return map[layout.Identity]*x509.Certificate{
		layout.APIServer:         server("kube-apiserver", apiNames),
		layout.KubeletServer:     server(n.Name, nodeNames),
		layout.Admin:             client("kelp-admin", masters),
		layout.KubeletClient:     client("kube-apiserver-kubelet-client", masters),
		layout.FrontProxyClient:  client(FrontProxyUser),
		layout.ControllerManager: client("system:kube-controller-manager"),
		layout.Scheduler:         client("system:kube-scheduler"),
		layout.KubeProxy:         client("system:kube-proxy"),
		layout.Kubelet:           client("system:node:"+n.Name, "system:nodes"),
		layout.NodeAddons:        client("kelp:node:"+n.Name, layout.NodeAddonsGroup),
	}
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

func (s store) read(path string) ([]byte, error) {
	return untrusted.ReadFile(s.data, relative(path), maxFileSize)
}

func (s store) write(path string, content []byte) error {
	return atomicfile.WriteIn(s.data, relative(path), content, 0o600)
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
