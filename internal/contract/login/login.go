// Package login describes the logins that a cluster's owner gives to other people.
//
// A login is a bearer token. Its record is a ClusterRole with no rules, which holds the
// token's hash. That kind of object suits because only an administrator may write
// one, every API server watches them anyway, and one can own bindings in any namespace.
package login

import (
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"kelp/internal/contract/pki"
)

const (
	// Prefix starts the names of a login's record, bindings and user.
	Prefix = "kelp:login:"
	// Group has every login. GroupPrefix starts the groups that the owner chooses, so none is Kubernetes' own.
	Group, GroupPrefix = "kelp:logins", "kelp:logins:"
	// Label is on each record and binding, with the login's ID.
	Label = "kelp/login"
)

// MarkerName is a file in nodefs.Sockets while there is a login. Its time of
// modification is when the last one expires.
const MarkerName = "logins"

// Unknown is the API server's answer to a token that is no login's.
const Unknown = "this login has expired or was revoked; ask the cluster's owner for a new one"

const (
	hashAnnotation      = "kelp/token-sha256"
	authorityAnnotation = "kelp/authority"
	expiresAnnotation   = "kelp/expires"
	groupsAnnotation    = "kelp/groups"
	// RoleAnnotation and NamespacesAnnotation only inform of the bindings that were made with the login.
	RoleAnnotation       = "kelp/role"
	NamespacesAnnotation = "kelp/namespaces"

	tokenPrefix = "kelp-login."
)

// Login is a login's record.
type Login struct {
	Name string
	// Groups lack GroupPrefix.
	Groups  []string
	Expires time.Time
	// authority is the key of the CA at the login's start. The login ends with it.
	hash, authority string
}

var nameShape = regexp.MustCompile(`^[a-z0-9][a-z0-9._@-]{0,62}$`)

// CheckName fails for what cannot name a login or a group.
func CheckName(name string) error {
	if !nameShape.MatchString(name) {
		return fmt.Errorf("%.80q is not a name: use up to 63 lower-case letters, digits and . _ @ -, and start with a letter or a digit", name)
	}
	return nil
}

// New makes a login for the cluster whose CA certificates are ca, in PEM.
func New(name string, groups []string, expires time.Time, ca []byte) (_ Login, token string) {
	token = tokenPrefix + name + "." + rand.Text()
	l := Login{Name: name, Groups: groups, Expires: expires.UTC().Truncate(time.Second), hash: hash(token)}
	if keys := pki.Fingerprints(ca); len(keys) > 0 {
		l.authority = keys[0]
	}
	return l, token
}

func hash(token string) string {
	sum := sha256.Sum256([]byte(token))
	return hex.EncodeToString(sum[:])
}

// NameIn returns the login that a bearer token claims to be, or false for another kind of token.
func NameIn(token string) (string, bool) {
	rest, ok := strings.CutPrefix(token, tokenPrefix)
	return rest[:max(strings.LastIndex(rest, "."), 0)], ok
}

// Accepts reports whether token is this login's.
func (l Login) Accepts(token string) bool {
	return subtle.ConstantTimeCompare([]byte(hash(token)), []byte(l.hash)) == 1
}

// Valid reports whether the login works now, in a cluster that trusts the CA certificates ca.
func (l Login) Valid(now time.Time, ca []byte) bool {
	return now.Before(l.Expires) && slices.Contains(pki.Fingerprints(ca), l.authority)
}

// ID tells the login from an earlier one of the same name.
func (l Login) ID() string { return l.hash[:8] }

// User is the login's name in RBAC.
func (l Login) User() string { return Prefix + l.Name + ":" + l.ID() }

// UserGroups are the login's groups in RBAC.
func (l Login) UserGroups() []string {
	groups := []string{Group}
	for _, g := range l.Groups {
		groups = append(groups, GroupPrefix+g)
	}
	return groups
}

// Annotations are those of the record, which is called Prefix + Name.
func (l Login) Annotations() map[string]string {
	return map[string]string{
		hashAnnotation: l.hash, authorityAnnotation: l.authority,
		expiresAnnotation: l.Expires.Format(time.RFC3339), groupsAnnotation: strings.Join(l.Groups, ","),
	}
}

// FromRecord reads a ClusterRole. It reports false for one that is no login.
func FromRecord(name string, annotations map[string]string) (l Login, ok bool) {
	if l.Name, ok = strings.CutPrefix(name, Prefix); !ok {
		return l, false
	}
	l.hash, l.authority = annotations[hashAnnotation], annotations[authorityAnnotation]
	l.Groups = strings.FieldsFunc(annotations[groupsAnnotation], func(r rune) bool { return r == ',' })
	sum, badHash := hex.DecodeString(l.hash)
	var badTime error
	l.Expires, badTime = time.Parse(time.RFC3339, annotations[expiresAnnotation])
	return l, badHash == nil && len(sum) == sha256.Size && badTime == nil &&
		!slices.ContainsFunc(append([]string{l.Name}, l.Groups...), func(name string) bool { return CheckName(name) != nil })
}
