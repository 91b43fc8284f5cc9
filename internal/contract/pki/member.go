package pki

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
)

// A node that joins has one key for all its certificates, and they name the node
// in their subject. The API server honours them only while that node is a
// member with that key, which is how they are revoked.
const memberUnit = "kelp:member:"

// MemberName returns the node on whose membership a certificate depends, or "".
func MemberName(cert *x509.Certificate) string {
	for _, unit := range cert.Subject.OrganizationalUnit {
		if name, ok := strings.CutPrefix(unit, memberUnit); ok {
			return name
		}
	}
	return ""
}

// MemberKey derives a node's key from its private mesh key, and does not reveal it.
func MemberKey(mesh member.Key) *ecdsa.PrivateKey {
	for seed := append([]byte("kelp member key"), mesh[:]...); ; {
		sum := sha256.Sum256(seed)
		if key, err := ecdsa.ParseRawPrivateKey(elliptic.P256(), sum[:]); err == nil {
			return key
		}
		seed = sum[:] // It was past the curve's order.
	}
}

// Fingerprint is the member.Member.Identity of a public key.
func Fingerprint(key crypto.PublicKey) string {
	der, _ := x509.MarshalPKIXPublicKey(key)
	sum := sha256.Sum256(der)
	return hex.EncodeToString(sum[:])
}

// Proof returns a certificate that says nothing, and shows only that its
// sender has the key.
func Proof(key *ecdsa.PrivateKey) (*tls.Certificate, error) {
	template := client("kelp")
	proof, err := store{now: time.Now()}.issue(template, key, pair{template, key}, leafLife)
	if err != nil {
		return nil, err
	}
	return &tls.Certificate{Certificate: [][]byte{proof.cert.Raw}, PrivateKey: key}, nil
}

// workerTemplates are all the certificates that a worker gets.
func workerTemplates(name string, addresses addrs.Plan, index int) map[nodefs.Identity]*x509.Certificate {
	all := nodeTemplates(name, addresses, index)
	// A worker picks its own name, which could be "kubernetes".
	all[nodefs.KubeletServer] = server(name, nodeNames(name, addresses, index)[1:])
	all[nodefs.NodeAddons].Subject.Organization = []string{nodefs.WorkerAddonsGroup}
	for _, template := range all {
		template.Subject.OrganizationalUnit = []string{memberUnit + name}
	}
	return all
}

func kubeletSubject(name string) *x509.CertificateRequest {
	subject := kubelet(name).Subject
	subject.OrganizationalUnit = []string{memberUnit + name}
	return &x509.CertificateRequest{Subject: subject}
}

// KubeletRequest makes a joiner's certificate request, as PEM.
func KubeletRequest(name string, key *ecdsa.PrivateKey) ([]byte, error) {
	der, err := x509.CreateCertificateRequest(rand.Reader, kubeletSubject(name), key)
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der}), err
}

// ReadKubeletRequest is the reverse of KubeletRequest, and accepts no other.
func ReadKubeletRequest(text []byte) (name, identity string, err error) {
	r, err := x509.ParseCertificateRequest(findBlock(text, "CERTIFICATE REQUEST"))
	if err != nil {
		return "", "", err
	}
	name = strings.TrimPrefix(r.Subject.CommonName, nodefs.KubeletUser)
	if r.CheckSignature() != nil || len(r.Extensions) > 0 || r.Subject.String() != kubeletSubject(name).Subject.String() {
		return "", "", errors.New("it is not a request of kelp join")
	}
	return name, Fingerprint(r.PublicKey), nil
}

// Files are credentials on their way to a member, by their path in its node. A
// certificate comes without its key.
type Files map[string][]byte

// sharedKeys are what control-plane nodes have in common.
var sharedKeys = []string{
	nodefs.CACert, nodefs.CAKey, nodefs.FrontProxyCACert, nodefs.FrontProxyCAKey,
	nodefs.EtcdCACert, nodefs.EtcdCAKey, nodefs.ServiceAccountKey, nodefs.EncryptionKey,
}

// Grant returns the credentials of the member m, whose public key is key. data is
// a control-plane node's.
func Grant(data *os.Root, addresses addrs.Plan, m member.Member, key crypto.PublicKey, now time.Time) (Files, error) {
	s, files := store{data, now}, Files{}
	// The old keys can still make any Node look like one of the control plane.
	if r, err := ReadRotation(data); m.ControlPlane() && (r != nil || err != nil) {
		return nil, ErrRotating
	}
	for _, path := range sharedKeys {
		if m.ControlPlane() || path == nodefs.CACert {
			err := s.checkFile(path)
			if err == nil {
				files[path], err = s.read(path)
			}
			if err != nil {
				return nil, fmt.Errorf("this control-plane node's %s: %w", path, err)
			}
		}
	}
	if m.ControlPlane() {
		return files, nil
	}
	ca, err := s.pair(nodefs.CACert, nodefs.CAKey)
	if err != nil {
		return nil, err
	}
	for id, template := range workerTemplates(m.Name, addresses, m.Index) {
		cert, err := s.sign(template, key, ca, leafLife)
		if err != nil {
			return nil, err
		}
		files[id.File()] = pair{cert: cert}.certPEM()
	}
	return files, nil
}

// Wanted lists the files that a joined node must ask its cluster for. A worker
// wants new certificates at half their life, and urgently once they are useless.
func Wanted(data *os.Root, n *plan.Node, now time.Time) (paths []string, urgent bool) {
	s := store{data, now}
	if !n.Role.IsWorker() {
		paths = slices.DeleteFunc(slices.Clone(sharedKeys), func(path string) bool { return s.checkFile(path) == nil })
		// With its key, the node can make an authority's certificate itself.
		return paths, slices.ContainsFunc(paths, func(path string) bool { return strings.HasSuffix(path, ".key") })
	}
	text, _ := s.read(nodefs.CACert)
	ca, caErr := x509.ParseCertificate(findBlock(text, certBlock))
	for id, template := range workerTemplates(n.Name, n.Addresses, n.Index) {
		leaf, err := s.pair(id.File(), id.File())
		if caErr != nil || err != nil || !s.serves(leaf, template, ca) {
			paths = append(paths, id.File())
			urgent = urgent || caErr != nil || err != nil || now.After(leaf.cert.NotAfter) ||
				!slices.ContainsFunc(certificates(text), func(c *x509.Certificate) bool { return leaf.cert.CheckSignatureFrom(c) == nil })
		}
	}
	if len(paths) > 0 {
		paths = append(paths, nodefs.CACert)
	}
	return paths, urgent
}

// Accept stores those of files that paths names. key is the member's.
func Accept(data *os.Root, files Files, paths []string, key *ecdsa.PrivateKey) error {
	s := store{data: data}
	if err := s.makeFolder(); err != nil {
		return err
	}
	for _, path := range paths {
		content := files[path]
		if len(content) == 0 || len(content) > maxFileSize/2 {
			return fmt.Errorf("the cluster sent no usable %s", path)
		} else if !slices.Contains(sharedKeys, path) {
			content = append(append(bytes.TrimSpace(content), '\n'), keyPEM(key)...)
		}
		if err := s.write(path, content); err != nil {
			return err
		}
	}
	return nil
}
