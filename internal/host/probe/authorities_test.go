package probe

import (
	"encoding/pem"
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestCABundleJoinsTheFileAndTheFoldersAndHasNoKey(t *testing.T) {
	block := func(kind, content string) string {
		return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: []byte(content)}))
	}
	a, b, c := block("CERTIFICATE", "a"), block("CERTIFICATE", "b"), block("CERTIFICATE", "c")
	first, second, elsewhere := t.TempDir(), t.TempDir(), t.TempDir()
	write := func(dir, name, text string) error { return os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600) }
	if err := errors.Join(
		write(elsewhere, "bundle", "# first\n"+a), write(elsewhere, "linked", c+a), write(first, "server.pem", block("PRIVATE KEY", "k")+b),
		os.Symlink(filepath.Join(elsewhere, "linked"), filepath.Join(second, "c.pem")),
	); err != nil {
		t.Fatal(err)
	}
	t.Setenv("SSL_CERT_FILE", filepath.Join(elsewhere, "bundle"))
	t.Setenv("SSL_CERT_DIR", first+":/absent:"+second)
	if got := string(CABundle()); got != a+b+c {
		t.Errorf("got\n%s", got)
	}
}
