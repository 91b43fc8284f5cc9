package bugreport

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const (
	redacted = "[redacted]"
	// minSecret keeps a Secret's "true" or "5432" from wiping out the logs.
	minSecret = 6
	// secretWord is in the name of a field that holds a secret.
	secretWord = `(?i:passw(?:or)?d|secret|token|credential|signature|authorization|(?:api|access|private)[_-]?key)`
)

// Secrets are values that must not leave the host, in each usual spelling.
type Secrets struct{ values map[string]bool }

// Add records a secret, and each of its lines.
func (s *Secrets) Add(secret string) {
	if s.values == nil {
		s.values = map[string]bool{}
	}
	for _, part := range append(strings.Split(secret, "\n"), secret) {
		if len(strings.TrimSpace(part)) < minSecret {
			continue
		}
		s.values[base64.RawStdEncoding.EncodeToString([]byte(part))] = true
		part = strings.TrimSpace(part)
		inJSON, _ := json.Marshal(part) // Any string has a JSON form.
		for _, quoted := range []string{string(inJSON), strconv.Quote(part)} {
			s.values[quoted[1:len(quoted)-1]] = true
		}
		s.values[part], s.values[url.QueryEscape(part)] = true, true
	}
}

var secretField = regexp.MustCompile(secretWord + `|(?i:header)`)

// AddFrom records what decoded JSON holds in its URLs' passwords and below any
// field that is named like a secret.
func (s *Secrets) AddFrom(value any) { s.addFrom(value, false) }

func (s *Secrets) addFrom(value any, secret bool) {
	switch value := value.(type) {
	case map[string]any:
		for name, member := range value {
			s.addFrom(member, secret || secretField.MatchString(name))
		}
	case []any:
		for _, item := range value {
			s.addFrom(item, secret)
		}
	case string:
		// A path, as of --token-auth-file, only says where the secret is.
		if secret && !strings.HasPrefix(value, "/") {
			s.Add(value)
		}
		if u, err := url.Parse(value); err == nil {
			password, _ := u.User.Password()
			s.Add(password)
		}
	}
}

// shapes match secrets that nobody told of. The last group that took part in a
// match is the secret.
var shapes = []*regexp.Regexp{
	regexp.MustCompile(`-----BEGIN [A-Z ]*PRIVATE KEY-----((?:[\sA-Za-z0-9+/=]|\\+n)*)`),
	// A line of PEM whose start was cut off, and PEM in a kubeconfig.
	regexp.MustCompile(`(?m)^\s*([A-Za-z0-9+/]{64})$`),
	regexp.MustCompile(`(LS0tLS1CRUdJTi[A-Za-z0-9+/=]+)`),
	// kelp's join token, a JSON web token, and a bootstrap token.
	regexp.MustCompile(`kelp\d\.([\w.-]{32,})`),
	regexp.MustCompile(`(eyJ[\w-]+\.[\w-]+\.[\w-]*)`),
	regexp.MustCompile(`\b[a-z0-9]{6}\.([a-z0-9]{16})\b`),
	regexp.MustCompile(`(?:Bearer|Basic) ([\w.~+/=-]{8,})`),
	regexp.MustCompile(`://([^/\s"]+)@`),
	regexp.MustCompile(secretWord + `(?:\\?":\s*|=)(?:"((?:[^"\\\n]|\\.)+)|\\"((?:[^"\\\n]|\\[^"])+)|([^\s"&\\{\[]+))`),
	regexp.MustCompile(`(?i:passw(?:or)?d): +([^\s"\\]+)`),
	// From -v=8 on, Kubernetes logs request bodies, as JSON or as a hex dump.
	regexp.MustCompile(`"(?:data|stringData)\\?":\{([^}\n]+)`),
	regexp.MustCompile(`(?m)^\s*[0-9a-f]{8}  ([0-9a-f]{2} .*)`),
}

func (s *Secrets) redactor() func(string) string {
	// Longest first, or a secret that starts another would leave the other's end.
	values := slices.SortedFunc(maps.Keys(s.values), func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	var pairs []string
	for _, value := range values {
		pairs = append(pairs, value, redacted)
	}
	known := strings.NewReplacer(pairs...)
	return func(text string) string {
		text = known.Replace(text)
		for _, shape := range shapes {
			text = redactShape(text, shape)
		}
		return text
	}
}

func redactShape(text string, shape *regexp.Regexp) string {
	var out strings.Builder
	done := 0
	for _, groups := range shape.FindAllStringSubmatchIndex(text, -1) {
		groups = slices.DeleteFunc(groups, func(index int) bool { return index < 0 })
		out.WriteString(text[done:groups[len(groups)-2]] + redacted)
		done = groups[len(groups)-1]
	}
	return out.String() + text[done:]
}
