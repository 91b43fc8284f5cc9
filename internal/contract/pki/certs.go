package pki

import (
	"cmp"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"io/fs"
	"net"
	"slices"
	"time"
)

const (
	year          = 365 * 24 * time.Hour
	leafLife      = year
	authorityLife = 10 * year
	// backdate allows for clocks that differ or are set back a little.
	backdate = time.Hour

	certBlock = "CERTIFICATE"
	keyBlock  = "EC PRIVATE KEY"
)

// pair is a certificate and its key.
type pair struct {
	cert *x509.Certificate
	key  *ecdsa.PrivateKey
}

// lastingKey returns the key at path, making it if there is none.
func (s store) lastingKey(path string) (*ecdsa.PrivateKey, error) {
	text, err := s.read(path)
	if errors.Is(err, fs.ErrNotExist) {
		key, err := newKey()
		if err != nil {
			return nil, err
		}
		return key, s.write(path, keyPEM(key))
	} else if err != nil {
		return nil, s.damaged(path, err)
	}
	key, err := x509.ParseECPrivateKey(findBlock(text, keyBlock))
	if err != nil {
		return nil, s.damaged(path, err)
	}
	return key, nil
}

// authority returns a CA. Its renewed certificate has the same name and key,
// so all that it has issued stays valid.
func (s store) authority(name, certPath, keyPath string) (pair, error) {
	key, err := s.lastingKey(keyPath)
	if err != nil {
		return pair{}, err
	}
	// During a rotation, the other authority follows this one in its file.
	text, _ := s.read(certPath)
	certs, template := certificates(text), authorityTemplate(name)
	// What it has signed names it, and a restored or rotated cluster has another name.
	known := slices.Concat(certs, s.endorsements(keyPath))
	if i := slices.IndexFunc(known, func(c *x509.Certificate) bool { return key.PublicKey.Equal(c.PublicKey) }); i >= 0 {
		template.Subject.CommonName = known[i].Subject.CommonName
	}
	if len(certs) > 0 && s.serves(pair{certs[0], key}, template, certs[0]) {
		return pair{certs[0], key}, nil
	}
	ca, err := s.issue(template, key, pair{template, key}, authorityLife)
	if err != nil {
		return pair{}, err
	}
	return ca, s.write(certPath, append(ca.certPEM(), certificatesPEM(certs[min(len(certs), 1):]...)...))
}

func authorityTemplate(name string) *x509.Certificate {
	return &x509.Certificate{
		Subject:               pkix.Name{CommonName: name},
		IsCA:                  true,
		BasicConstraintsValid: true,
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
	}
}

// endorsements are the certificates by which earlier authorities vouch for the one with
// this key, the newest first. They follow the key in its file, and so go wherever it does.
// The API server presents them, for programs that still have an earlier authority.
func (s store) endorsements(keyPath string) []*x509.Certificate {
	text, _ := s.read(keyPath)
	return certificates(text)
}

// pair reads a certificate and its key, which may share a file.
func (s store) pair(certPath, keyPath string) (pair, error) {
	certText, certErr := s.read(certPath)
	keyText, keyErr := s.read(keyPath)
	cert, badCert := x509.ParseCertificate(findBlock(certText, certBlock))
	key, badKey := x509.ParseECPrivateKey(findBlock(keyText, keyBlock))
	return pair{cert, key}, cmp.Or(certErr, keyErr, badCert, badKey)
}

// leaf returns the pair in the file at path, replacing it if it will not do. The
// file has chain after the certificate.
func (s store) leaf(path string, template *x509.Certificate, issuer pair, chain ...*x509.Certificate) (pair, error) {
	if old, err := s.pair(path, path); err == nil && s.serves(old, template, issuer.cert) {
		return old, nil
	}
	key, err := newKey()
	if err != nil {
		return pair{}, err
	}
	fresh, err := s.issue(template, key, issuer, leafLife)
	if err != nil {
		return pair{}, err
	}
	return fresh, s.write(path, slices.Concat(fresh.certPEM(), certificatesPEM(chain...), keyPEM(key)))
}

// serves reports whether p is what template asks for, and in the first half of
// its life.
func (s store) serves(p pair, template, issuer *x509.Certificate) bool {
	c := p.cert
	return p.key.PublicKey.Equal(c.PublicKey) &&
		c.CheckSignatureFrom(issuer) == nil &&
		s.now.After(c.NotBefore) && s.now.Before(c.NotBefore.Add(c.NotAfter.Sub(c.NotBefore)/2)) &&
		c.Subject.String() == template.Subject.String() &&
		slices.Equal(c.DNSNames, template.DNSNames) &&
		slices.EqualFunc(c.IPAddresses, template.IPAddresses, net.IP.Equal)
}

func (s store) issue(template *x509.Certificate, key *ecdsa.PrivateKey, issuer pair, life time.Duration) (pair, error) {
	cert, err := s.sign(template, key.Public(), issuer, life)
	return pair{cert, key}, err
}

func (s store) sign(template *x509.Certificate, key crypto.PublicKey, issuer pair, life time.Duration) (*x509.Certificate, error) {
	template.NotBefore, template.NotAfter = s.now.Add(-backdate), s.now.Add(life)
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.cert, key, issuer.key)
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(der)
}

func newKey() (*ecdsa.PrivateKey, error) { return ecdsa.GenerateKey(elliptic.P256(), rand.Reader) }

func (p pair) certPEM() []byte { return CertPEM(p.cert.Raw) }

// CertPEM encodes a certificate that is in DER.
func CertPEM(der []byte) []byte { return pem.EncodeToMemory(&pem.Block{Type: certBlock, Bytes: der}) }

func keyPEM(key *ecdsa.PrivateKey) []byte {
	// It fails only for a curve that could not have been parsed or made here.
	der, _ := x509.MarshalECPrivateKey(key)
	return pem.EncodeToMemory(&pem.Block{Type: keyBlock, Bytes: der})
}

func findBlock(text []byte, kind string) []byte {
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == kind {
			return block.Bytes
		}
	}
	return nil
}
