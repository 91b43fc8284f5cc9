package images

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"kelp/internal/contract/config"
	"kelp/internal/contract/registries"
	"kelp/test/testca"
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
	g, err := Gather(t.Context(), config.Images{HostCredentials: true}, env, Gathered{})
	check(t, err)
	s, notes := g.Settings, g.Notes
	for repository, want := range map[string]registries.Login{
		"registry-1.docker.io/library/app": {Username: "hub", Secret: "pw"},
		"quay.test/team/app":               {Username: "team", Secret: "a:b"},
		"quay.test/teammate/app":           {Secret: "refresh"},
		"both.test/app":                    {Username: "podman", Secret: "p"},
		"stored.test/app":                  {Username: "ann", Secret: "for stored.test"},
		"quay.test.example/team/app":       {},
	} {
		if got := s.Login(repository); got != want {
			t.Errorf("%s: got %v, want %v", repository, got, want)
		}
	}
	if len(notes) != 1 || !strings.Contains(notes[0], "docker-credential-absent is not on PATH") {
		t.Errorf("notes %q", notes)
	}
	if g, err = Gather(t.Context(), config.Images{}, env, g); err != nil || len(g.Settings.Logins) > 0 {
		t.Errorf("without opting in, the node gets %v, %v", g.Settings.Logins, err)
	}
}

func TestANamedAuthFileIsTheOnlyOne(t *testing.T) {
	env := homeWith(t, map[string]string{
		"job.json":                     `{"auths": {"job.test": {"username": "job", "password": "j"}}}`,
		".config/containers/auth.json": `{"auths": {"podman.test": {"username": "ann", "password": "p"}}}`,
		".docker/config.json":          `{"auths": {"docker.test": {"username": "ann", "password": "d"}}}`,
	})
	for file, want := range map[string]map[string]registries.Login{"job.json": {"job.test": {Username: "job", Secret: "j"}}, "absent.json": {}} {
		logins, notes, err := hostLogins(t.Context(), append(env, "REGISTRY_AUTH_FILE="+filepath.Join(lookup(env, "HOME"), file)), nil)
		if err != nil || !maps.Equal(logins, want) || (len(want) == 0) != (len(notes) == 1) {
			t.Errorf("%s: got %v, the notes %q and %v", file, logins, notes, err)
		}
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
		if _, err := Gather(t.Context(), cfg, env, Gathered{}); err == nil || !strings.HasPrefix(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	proxy, notes := proxyFrom([]string{"HTTPS_PROXY=ftp://ann:hunter2@proxy.test", "http_proxy=proxy.test"}, registries.Proxy{})
	if proxy != (registries.Proxy{HTTP: "http://proxy.test:80"}) || len(notes) != 1 || strings.Contains(notes[0], "hunter2") {
		t.Errorf("got %+v and the notes %q", proxy, notes)
	}
}

func TestAnotherShellDropsNothingByAccident(t *testing.T) {
	authority, err := testca.Issue("a.test")
	check(t, err)
	env := homeWith(t, map[string]string{
		"ca.crt":   authority.CA,
		"job.json": `{"credHelpers": {"vault.test": "vault"}, "auths": {"job.test": {"username": "job", "password": "j"}}}`,
		"bin/docker-credential-vault": `#!/bin/sh
[ -z "$LOGGED_OUT" ] || { echo credentials not found in native keychain; exit 1; }
echo '{"Username": "ann", "Secret": "s"}'`,
	})
	home := lookup(env, "HOME")
	cfg := config.Images{HostCredentials: true, Registries: map[string]config.Registry{"a.test": {CA: home + "/ca.crt"}}}
	first, err := Gather(t.Context(), cfg, append(env, "https_proxy=proxy.test", "REGISTRY_AUTH_FILE="+home+"/job.json"), Gathered{})
	check(t, errors.Join(err, os.Remove(home+"/ca.crt")))
	for variable, want := range map[string]string{
		"OTHER=1":                "",
		"PATH=/nowhere":          "",
		"HTTPS_PROXY=ftp://bad":  "",
		"HTTPS_PROXY=other.test": "the proxy for pulls",
		"https_proxy=":           "no proxy for pulls",
		"LOGGED_OUT=1":           "no login for vault.test",
		"REGISTRY_AUTH_FILE=":    "no login for job.test, no login for vault.test",
	} {
		next, err := Gather(t.Context(), cfg, append(slices.Clip(env), variable), first)
		if got := strings.Join(first.Settings.Changed(next.Settings), ", "); err != nil || got != want || next.Settings.Registries["a.test"].CA == nil {
			t.Errorf("with %s: got %q, %v; want %q, and the authority kept", variable, got, err, want)
		}
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
