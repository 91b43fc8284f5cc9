package publish

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// guessScheme guesses whether a port speaks "http" or "https", and gives "" if nothing
// says so. It goes by the labels, or else by the numbers. A label
// is an appProtocol or a name.
func guessScheme(protocol corev1.Protocol, labels []string, numbers ...int32) string {
	if protocol != corev1.ProtocolTCP {
		return ""
	}
	for _, label := range labels {
		words := strings.FieldsFunc(strings.ToLower(label), func(r rune) bool { return r == '-' || r == '/' })
		switch {
		case hasAny(words, "https", "websecure", "wss"):
			return "https"
		case hasAny(words, "http", "http2", "h2c", "web", "ws"):
			return "http"
		}
	}
	for _, number := range numbers {
		switch number {
		case 443, 8443:
			return "https"
		case 80, 3000, 8000, 8080:
			return "http"
		}
	}
	return ""
}

func hasAny(words []string, wanted ...string) bool {
	return slices.ContainsFunc(words, func(w string) bool { return slices.Contains(wanted, w) })
}
