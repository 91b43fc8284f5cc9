package pki

import (
	"crypto/x509"
	"encoding/pem"
	"regexp"
	"slices"
)

// A cluster's ID comes from the key of its first authority, and each later
// authority has the ID in its name. So whatever holds an authority's certificate,
// such as a token, a kubeconfig or a snapshot, also says which cluster it is for.
const idLength = 32

var laterName = regexp.MustCompile(`^kelp:([0-9a-f]{32}):`)

func laterAuthorityName(id, fingerprint string) string { return "kelp:" + id + ":" + fingerprint[:8] }

// ClusterID returns the ID of the cluster that has these authorities, in DER, or
// "" if they are damaged.
func ClusterID(authorities []byte) string {
	certs, err := x509.ParseCertificates(authorities)
	if err != nil || len(certs) == 0 {
		return ""
	} else if name := laterName.FindStringSubmatch(certs[0].Subject.CommonName); name != nil {
		return name[1]
	}
	return Fingerprint(certs[0].PublicKey)[:idLength]
}

// IsRotated reports whether any of the authorities in PEM text has replaced an earlier one.
func IsRotated(text []byte) bool {
	return slices.ContainsFunc(certificates(text), func(c *x509.Certificate) bool { return laterName.MatchString(c.Subject.CommonName) })
}

// SameCluster reports whether two authorities, in DER, are one cluster's, as they
// are before and after a renewal or a rotation.
func SameCluster(a, b []byte) bool { return ClusterID(a) != "" && ClusterID(a) == ClusterID(b) }

// DER returns the certificates in PEM text one after the other, or nil.
func DER(text []byte) (der []byte) {
	for _, cert := range certificates(text) {
		der = append(der, cert.Raw...)
	}
	return der
}

// Fingerprints returns those of the keys of the certificates in PEM text. Of a
// cluster's authorities, the first is the one that signs.
func Fingerprints(text []byte) (keys []string) {
	for _, cert := range certificates(text) {
		keys = append(keys, Fingerprint(cert.PublicKey))
	}
	return keys
}

func sameKeys(a, b []byte) bool { return slices.Equal(Fingerprints(a), Fingerprints(b)) }

// certificates returns those in PEM text that can be parsed.
func certificates(text []byte) (certs []*x509.Certificate) {
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if cert, err := x509.ParseCertificate(block.Bytes); err == nil && block.Type == certBlock {
			certs = append(certs, cert)
		}
	}
	return certs
}

func certificatesPEM(certs ...*x509.Certificate) (text []byte) {
	for _, cert := range certs {
		text = append(text, pair{cert: cert}.certPEM()...)
	}
	return text
}
