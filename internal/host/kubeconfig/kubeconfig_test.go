package kubeconfig

import (
	"crypto/ed25519"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"math/big"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"
)

const users = `# my clusters
apiVersion: v1
kind: Config
clusters:
- name: work # the big one
  cluster:
    server: https://work.example
    extensions: [{name: mine, extension: {a: 1}}]
contexts:
- name: work
  context: {cluster: work, user: work}
users:
- name: work
  user:
    token: "0123"
current-context: ""
`

func entry(t *testing.T, name string) Entry {
	public, private, _ := ed25519.GenerateKey(nil)
	der, err := x509.CreateCertificate(nil, &x509.Certificate{SerialNumber: big.NewInt(1)}, &x509.Certificate{}, public, private)
	if err != nil {
		t.Fatal(err)
	}
	return Entry{Name: name, Server: "https://127.0.0.1:1", CA: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), Cert: []byte("c"), Key: []byte("k")}
}

func write(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "config")
	must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func contents(path string) string {
	data, _ := os.ReadFile(path)
	return string(data)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestAddThenRemoveLeavesTheFileAsItWas(t *testing.T) {
	var want any
	must(t, yaml.Unmarshal([]byte(users), &want))
	asJSON, _ := json.Marshal(want)
	for name, text := range map[string]string{
		"clean": users, "CRLF": strings.ReplaceAll(users, "\n", "\r\n"), "BOM": "\ufeff" + users, "markers": "---\n" + users + "---\n", "JSON": string(asJSON),
	} {
		path, e := write(t, text), entry(t, "kelp-a")
		must(t, Add(t.Context(), path, e, true))
		doc, _, err := read(path)
		if err != nil || value(doc.root, currentContext) != "kelp-a" || !doc.holds(e) {
			t.Errorf("%s: after Add: %v\n%s", name, err, contents(path))
		}
		must(t, Remove(t.Context(), path, e))
		var got any
		if err := yaml.Unmarshal([]byte(contents(path)), &got); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: after Remove: %v\n%s", name, err, contents(path))
		}
		if name == "clean" && contents(path) != users {
			t.Errorf("the text changed:\n%s", contents(path))
		}
	}
}

func TestEmptyFiles(t *testing.T) {
	for _, text := range []string{"", "\n", "# later\n", "apiVersion: v1\nclusters: null\nusers: []\n"} {
		path, e := write(t, text), entry(t, "kelp-a")
		must(t, Add(t.Context(), path, e, true))
		if doc, _, err := read(path); err != nil || !doc.holds(e) || strings.Contains(text, "#") != strings.Contains(contents(path), "# later") {
			t.Errorf("%q: %v\n%s", text, err, contents(path))
		}
	}
}

func TestRefreshKeepsTheUsersChoices(t *testing.T) {
	path, e := write(t, users), entry(t, "kelp-a")
	must(t, Add(t.Context(), path, e, true))
	edited := strings.NewReplacer(`current-context: "kelp-a"`, "current-context: work", "current-context: kelp-a", "current-context: work",
		"    user: kelp-a\n", "    user: kelp-a\n    namespace: dev\n").Replace(contents(path))
	must(t, os.WriteFile(path, []byte(edited), 0o600))
	e.Server = "https://127.0.0.1:2"
	must(t, Refresh(t.Context(), path, e))
	must(t, Add(t.Context(), path, e, false))
	for _, want := range []string{e.Server, "namespace: dev", "current-context: work"} {
		if !strings.Contains(contents(path), want) {
			t.Errorf("no %q in\n%s", want, contents(path))
		}
	}
}

func TestAnotherClusterOfTheSameNameIsLeftAlone(t *testing.T) {
	path := write(t, users)
	must(t, Add(t.Context(), path, entry(t, "kelp-a"), true))
	before := contents(path)
	must(t, Refresh(t.Context(), path, entry(t, "kelp-a")))
	must(t, Remove(t.Context(), path, entry(t, "kelp-a")))
	if contents(path) != before {
		t.Errorf("changed to\n%s", contents(path))
	}
}

func TestWhatIsNoKubeconfigIsNotTouched(t *testing.T) {
	for _, text := range []string{"a: [", "just text", "kind: Pod\n", "clusters: 3\n", users + "---\nkind: Config\n"} {
		path := write(t, text)
		if err := Add(t.Context(), path, entry(t, "kelp-a"), true); err == nil || !strings.Contains(err.Error(), path) || contents(path) != text || Check(path) == nil {
			t.Errorf("%q: %v", text, err)
		}
	}
}

func TestRacingWritersThroughALinkAndAStaleLock(t *testing.T) {
	target := write(t, users)
	path := filepath.Join(t.TempDir(), "link")
	must(t, os.Symlink(target, path))
	must(t, os.WriteFile(path+".lock", nil, 0o600))
	must(t, os.Chtimes(path+".lock", time.Time{}, time.Now().Add(-time.Hour)))
	must(t, Add(t.Context(), path, entry(t, "kelp-first"), true))
	var writers sync.WaitGroup
	for i := range 8 {
		e := entry(t, fmt.Sprint("kelp-", i))
		writers.Go(func() {
			if err := Add(t.Context(), path, e, true); err != nil {
				t.Error(err)
			}
		})
	}
	writers.Wait()
	if got := strings.Count(contents(target), "client-key-data"); got != 9 {
		t.Errorf("%d of 9 entries are in the link's target", got)
	}
}

func TestALongWaitDoesNotAgeTheNextLock(t *testing.T) {
	var age lockAge
	start := time.Now()
	ahead, later := start.Add(time.Hour), start.Add(time.Minute)
	if got := []time.Duration{age.of(ahead, start), age.of(ahead, later), age.of(later, later)}; !reflect.DeepEqual(got, []time.Duration{0, time.Minute, 0}) {
		t.Errorf("got %v", got)
	}
}

func TestDefault(t *testing.T) {
	exists := write(t, "")
	for env, want := range map[string]string{"": "/h/.kube/config", "/no/a:" + exists + ":/no/b": exists, "/no/a::/no/b:": "/no/b"} {
		if got := Default(env, "/h"); got != want {
			t.Errorf("%q: got %s, want %s", env, got, want)
		}
	}
}

func TestJSONStaysJSON(t *testing.T) {
	path, e := write(t, "{\r\n\t\"apiVersion\": \"v1\", \"kind\": \"Config\",\r\n\t\"users\": [{\"name\": \"work\", \"user\": {\"token\": \"0123\"}}]\r\n}\r\n"), entry(t, "kelp-a")
	must(t, Add(t.Context(), path, e, true))
	if got := contents(path); !json.Valid([]byte(got)) || !Holds(path, e) || !strings.Contains(got, `"token": "0123"`) {
		t.Errorf("got %s", got)
	}
}

func TestWhatIsReadOnlyIsRefused(t *testing.T) {
	for name, mode := range map[string]os.FileMode{"config": 0o444, ".": 0o555} {
		path, e := write(t, users), entry(t, "kelp-a")
		must(t, Add(t.Context(), path, e, true))
		before, locked := contents(path), filepath.Join(filepath.Dir(path), name)
		must(t, os.Chmod(locked, mode))
		e.Server = "https://127.0.0.1:2"
		for _, err := range []error{Check(path), Add(t.Context(), path, e, true), Refresh(t.Context(), path, e), Remove(t.Context(), path, e)} {
			if err == nil || !strings.Contains(err.Error(), locked+" is read-only") || contents(path) != before {
				t.Errorf("%s with mode %v: %v", name, mode, err)
			}
		}
		must(t, os.Chmod(locked, 0o700))
	}
}

func TestADanglingLinkIsFollowed(t *testing.T) {
	dir, e := t.TempDir(), entry(t, "kelp-a")
	link, astray := filepath.Join(dir, "link"), filepath.Join(dir, "astray")
	must(t, os.Symlink("target", link))
	must(t, Add(t.Context(), link, e, true))
	if to, _ := os.Readlink(link); to != "target" || !Holds(filepath.Join(dir, "target"), e) {
		t.Errorf("the link leads to %q", to)
	}
	must(t, os.Symlink("unmounted/target", astray))
	if err := Check(astray); err == nil || !strings.Contains(err.Error(), "unmounted") {
		t.Errorf("a link into a folder that is not there: %v", err)
	}
}

func TestOneOfManyTakesAStaleLock(t *testing.T) {
	path := write(t, "")
	for range 5 {
		must(t, os.WriteFile(path+".lock", nil, 0))
		must(t, os.Chtimes(path+".lock", time.Time{}, time.Now().Add(-time.Hour)))
		var holders atomic.Int32
		var waiters sync.WaitGroup
		for range 8 {
			waiters.Go(func() {
				unlock, err := lock(t.Context(), path)
				if err != nil || holders.Add(1) > 1 {
					t.Errorf("the lock has %d holders: %v", holders.Load(), err)
					return
				}
				time.Sleep(time.Millisecond)
				holders.Add(-1)
				unlock()
			})
		}
		waiters.Wait()
	}
	must(t, os.WriteFile(path+".lock", []byte("the user's"), 0o600))
	must(t, os.Chtimes(path+".lock", time.Time{}, time.Now().Add(-time.Hour)))
	if _, err := lock(t.Context(), path); err == nil || contents(path+".lock") != "the user's" {
		t.Errorf("a file that is no lock: %v", err)
	}
}
