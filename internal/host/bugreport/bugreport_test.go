package bugreport

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/url"
	"strings"
	"testing"
	"time"
)

// packed returns what becomes of a file in the archive.
func packed(t *testing.T, b *Bundle, text string) string {
	t.Helper()
	_, _ = io.WriteString(b.Create("log"), text)
	var archive bytes.Buffer
	if err := b.Pack(&archive, "report", time.Unix(0, 0)); err != nil {
		t.Fatal(err)
	}
	plain, err := gzip.NewReader(&archive)
	if err != nil {
		t.Fatal(err)
	}
	files := tar.NewReader(plain)
	if header, err := files.Next(); err != nil || header.Name != "report/log" {
		t.Fatalf("got %+v, %v", header, err)
	}
	data, err := io.ReadAll(files)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func TestSecretsAreKnownByTheirShape(t *testing.T) {
	for _, line := range []string{
		"-----BEGIN EC PRIVATE KEY-----\nAAAA\nplanted==\n-----END EC PRIVATE KEY----- kept",
		`key="-----BEGIN PRIVATE KEY-----\nAAAA\nplanted\n-----END PRIVATE KEY-----" kept`,
		"\tplanted" + strings.Repeat("A", 57) + "\nkept",
		"client-key-data: LS0tLS1CRUdJTiBplanted== kept",
		"as eyJhbGc.planted.c2ln kept",
		"join with abcdef.planted123456789 kept",
		"Authorization: Bearer planted.x kept",
		"proxy http://ann:planted@pl@proxy.test:3128 kept",
		`GET /blob?X-Amz-Signature=planted&kept`,
		`DB_PASSWORD=planted kept`,
		`--api-key="one \" planted" kept`,
		`{"refresh_token": "one planted", "kept": 1}`,
		`err="{\"password\":\"one planted\",\"kept\":1}"`,
		"password: planted kept",
		`body="{\"data\":{\"a\":\"planted\"},\"kept\":1}"`,
		"\t00000010  70 6c 61 6e 74 65 64  |planted|\nkept",
	} {
		if got := packed(t, &Bundle{}, line); strings.Contains(got, "planted") || !strings.Contains(got, "kept") {
			t.Errorf("%s\nbecame:\n%s", line, got)
		}
	}
}

func TestOrdinaryLinesStay(t *testing.T) {
	const log = `E1225 14:10:12.000 7 pod_workers.go:1324] "Error syncing pod" err="failed to fetch token: connection refused"
pull https://registry.test/app@sha256:00ff from 10.97.0.10 port=5432 ready=true --token-auth-file /etc/tokens
`
	var b Bundle
	b.Secrets.Add("true")
	b.Secrets.AddFrom(map[string]any{"token-auth-file": "/etc/tokens", "mirror": "https://registry.test"})
	if got := packed(t, &b, log); got != log {
		t.Errorf("got:\n%s", got)
	}
}

func TestKnownSecretsInEverySpelling(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	alphabet := []rune("ab09 \"\\<&%/é\t")
	for range 200 {
		secret := "Z"
		for range 4 + random.IntN(30) {
			secret += string(alphabet[random.IntN(len(alphabet))])
		}
		secret += "Z"
		var b Bundle
		b.Secrets.Add(secret[:len(secret)-1])
		b.Secrets.Add("first line\n" + secret + "\n")
		inJSON, _ := json.Marshal(secret)
		text := fmt.Sprintf("%s|%[1]q|%s|%s|%s", secret, inJSON, url.QueryEscape(secret), base64.RawStdEncoding.EncodeToString([]byte(secret)))
		if got := strings.ReplaceAll(packed(t, &b, text), redacted, ""); got != `|""|""||` {
			t.Fatalf("of %s, there is left: %s", text, got)
		}
	}
}

func TestSecretsInSettings(t *testing.T) {
	var b Bundle
	b.Secrets.AddFrom(map[string]any{
		"staticPodURLHeader": map[string]any{"X-Key": []any{"planted-1"}},
		"mirrors":            []any{"https://ann:planted-2@mirror.test"},
	})
	if got := packed(t, &b, "planted-1 planted-2 mirror.test"); got != "[redacted] [redacted] mirror.test" {
		t.Errorf("got %s", got)
	}
}

func TestALongFileKeepsItsLastWholeLines(t *testing.T) {
	var file tail
	for i := range maxFile / 5 {
		_, _ = fmt.Fprintf(&file, "%08d\n", i)
	}
	lines := strings.Split(file.String(), "\n")
	if len(lines) > maxFile/9+2 || len(lines[1]) != 8 || lines[len(lines)-2] != fmt.Sprintf("%08d", maxFile/5-1) {
		t.Errorf("got %d lines, from %q to %q", len(lines), lines[:2], lines[len(lines)-2:])
	}
}
