// Package join is how a node enters a cluster, as the host's side speaks it:
// the token that a user carries to another host, the certificate request that
// makes the node a member, and what a member may ask of the control plane. It
// uses plain HTTP, since kelp itself links no Kubernetes.
package join

import (
	"bytes"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net/netip"
	"regexp"
	"strings"
	"time"
	"unicode"
)

// Token is all that a host needs to join.
type Token struct {
	// Servers are the control-plane nodes' addresses.
	Servers []netip.AddrPort `json:"servers"`
	// CA is the certificate, in DER, that they must lead to.
	CA []byte `json:"ca"`
	// Bearer is upstream's bootstrap token, ID.SECRET.
	Bearer string `json:"bearer"`
	// Expires and ControlPlane only inform; the server goes by its own record.
	Expires      time.Time `json:"expires"`
	ControlPlane bool      `json:"controlPlane,omitempty"`
}

const (
	tokenPrefix = "kelp1."
	// maxTokenFile bounds a file that holds a token.
	maxTokenFile = 64 << 10
	maxServers   = 16
)

var (
	bearerShape = regexp.MustCompile(`^[a-z0-9]{6}\.[a-z0-9]{16}$`)
	anyVersion  = regexp.MustCompile(`^kelp[0-9]+\.`)
)

// ID names the token in lists. It is no secret.
func (t Token) ID() string {
	id, _, _ := strings.Cut(t.Bearer, ".")
	return id
}

// Text is the token as one line. Its checksum tells a bad copy from a wrong token.
func (t Token) Text() string {
	data, _ := json.Marshal(t)
	body := base64.RawURLEncoding.EncodeToString(data)
	return tokenPrefix + body + "." + checksum(body)
}

func checksum(body string) string { return fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(body))) }

// ReadToken reads a token from a file, which may have comments and blank lines,
// and may wrap the token as mail does. No error repeats any of it.
func ReadToken(r io.Reader) (Token, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxTokenFile+1))
	if err != nil {
		return Token{}, err
	} else if len(data) > maxTokenFile {
		return Token{}, fmt.Errorf("it is over %d bytes, so it is no token", maxTokenFile)
	}
	var text strings.Builder
	for line := range bytes.FieldsFuncSeq(bytes.TrimPrefix(data, []byte("\ufeff")), func(r rune) bool { return r == '\n' || r == '\r' }) {
		line, _, _ = bytes.Cut(line, []byte("#"))
		for word := range bytes.FieldsFuncSeq(line, unicode.IsSpace) {
			text.Write(word)
		}
	}
	return parseToken(text.String())
}

func parseToken(text string) (Token, error) {
	const again = "copy all of what kelp token create printed"
	rest, ok := strings.CutPrefix(text, tokenPrefix)
	body, sum, _ := strings.Cut(rest, ".")
	switch {
	case text == "":
		return Token{}, errors.New("it holds no token; " + again)
	case !ok && anyVersion.MatchString(text):
		return Token{}, errors.New("the token is from a newer kelp; upgrade this one")
	case !ok && !strings.HasPrefix(tokenPrefix, text):
		return Token{}, fmt.Errorf("it is not a kelp token, which begins with %q; %s", tokenPrefix, again)
	case len(sum) < len(checksum("")):
		return Token{}, errors.New("the token is truncated; " + again)
	case strings.Contains(sum, tokenPrefix):
		return Token{}, errors.New("it holds more than one token; keep one")
	case sum != checksum(body):
		return Token{}, errors.New("the token is damaged: its checksum does not match; " + again)
	}
	var t Token
	data, err := base64.RawURLEncoding.DecodeString(body)
	if err == nil {
		err = json.Unmarshal(data, &t)
	}
	if err == nil {
		_, err = x509.ParseCertificate(t.CA)
	}
	if err != nil || !bearerShape.MatchString(t.Bearer) || len(t.Servers) == 0 || len(t.Servers) > maxServers {
		return Token{}, errors.New("the token was not made by kelp token create")
	}
	return t, nil
}
