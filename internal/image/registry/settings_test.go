package registry

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"kelp/internal/config"
	"kelp/internal/layout"
)

func homeWith(t *testing.T, files map[string]string) []string {
	home := t.TempDir()
	for name, text := range files {
		check(t, os.MkdirAll(filepath.Dir(filepath.Join(home, name)), 0o700))
		check(t, os.WriteFile(filepath.Join(home, name), []byte(text), 0o700))
	}
	return []string{"HOME=" + home, "PATH=" + home + "/bin"}
}

func TestHostLogins(t *testing.T) {
	env := homeWith(t, map[string]string{
		".config/containers/auth.json": `{"auths": {"quay.test/team": {"auth": "dGVhbTphOmI="}, "both.test": {"username": "podman", "password": "p"}}}`,
		".docker/config.json": "\ufeff{\r\n" + `"credsStore": "vault", "credHelpers": {"cloud.test": "absent"}, "auths": {
			"https://index.docker.io/v1/": {"auth": "aHViOnB3"}, "quay.test": {"identitytoken": "refresh"},
			"both.test": {"auth": "aHViOnB3"}, "stored.test": {}}}`,
		"bin/docker-credential-vault": `#!/bin/sh
read server
case $1 in list) echo '{"stored.test": "ann"}';; get) echo '{"Username": "ann", "Secret": "for '$server'"}';; esac`,
	})
	files, notes, err := Files(t.Context(), config.Images{HostCredentials: true}, env)
	check(t, err)
	s, err := parse(files[layout.Registries].Data)
	check(t, err)
	for repository, want := range map[string]Login{
		"registry-1.docker.io/library/app": {"hub", "pw"},
		"quay.test/team/app":               {"team", "a:b"},
		"quay.test/teammate/app":           {Secret: "refresh"},
		"both.test/app":                    {"podman", "p"},
		"stored.test/app":                  {"ann", "for stored.test"},
		"quay.test.example/team/app":       {},
	} {
		if got := s.login(repository); got != want {
			t.Errorf("%s: got %v, want %v", repository, got, want)
		}
	}
	if len(notes) != 1 || !strings.Contains(notes[0], "docker-credential-absent is not on PATH") || !files[layout.Registries].Secret {
		t.Errorf("notes %q, secret %v", notes, files[layout.Registries].Secret)
	}
	files, _, err = Files(t.Context(), config.Images{}, env)
	if got := string(files[layout.Registries].Data); err != nil || got != "{}" {
		t.Errorf("without opting in, the node gets %s, %v", got, err)
	}
}

func TestBadInputIsNamedAndSecretsAreNot(t *testing.T) {
	env := homeWith(t, map[string]string{".docker/config.json": `{"auths": {"a.test": {"auth": "hunter2!"}}}`})
	file := filepath.Join(lookup(env, "HOME"), ".docker/config.json")
	for want, cfg := range map[string]config.Images{
		"images.hostCredentials: read " + file + ": a.test":   {HostCredentials: true},
		"images.registries.a.test.ca: " + file + " holds no":  {Registries: map[string]config.Registry{"a.test": {CA: file}}},
		"images.registries.a.test.ca: open " + file + ".gone": {Registries: map[string]config.Registry{"a.test": {CA: file + ".gone"}}},
	} {
		if _, _, err := Files(t.Context(), cfg, env); err == nil || !strings.HasPrefix(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	proxy, notes := proxyFrom([]string{"HTTPS_PROXY=ftp://ann:hunter2@proxy.test", "http_proxy=proxy.test"})
	if proxy != (Proxy{HTTP: "http://proxy.test:80"}) || len(notes) != 1 || strings.Contains(notes[0], "hunter2") {
		t.Errorf("got %+v and the notes %q", proxy, notes)
	}
}
