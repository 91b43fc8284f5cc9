// Package images is the host's side of image pulls. It gathers the user's mirrors,
// authorities, proxy and logins, and relays registry reads to the host itself.
// The relay is a socket that no pod is given, so pods gain nothing from it.
package images

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"kelp/internal/contract/config"
	"kelp/internal/contract/registries"
)

// maxFileSize bounds each file that is read from the host.
const maxFileSize = 4 << 20

// Gathered is what a node needs to pull images, and where that came from.
type Gathered struct {
	Settings registries.Settings `json:"settings"`
	// CAFiles has the path of each registry's authority.
	CAFiles map[string]string `json:"caFiles,omitempty"`
	// Env has the variables that named the proxy and the files with logins.
	Env []string `json:"env,omitempty"`
	// Notes tell the user what could not be read.
	Notes []string `json:"notes,omitempty"`
}

// Gather reads what cfg and the user's environment say. earlier is what a running
// node has. Another shell may lack a variable, a file or a credential helper, and
// what came from that one then stays.
func Gather(ctx context.Context, cfg config.Images, env []string, earlier Gathered) (Gathered, error) {
	g := Gathered{CAFiles: map[string]string{}, Env: inherit(earlier.Env, env)}
	env = slices.Concat(env, g.Env)
	g.Settings.Proxy, g.Notes = proxyFrom(env, earlier.Settings.Proxy)
	g.Settings.Registries = map[string]registries.Registry{}
	for _, name := range slices.Sorted(maps.Keys(cfg.Registries)) {
		given, key := cfg.Registries[name], registries.Canonical(name)
		r := registries.Registry{Mirrors: given.Mirrors, PlainHTTP: given.PlainHTTP}
		if field := "images.registries." + name + ".ca"; given.CA != "" {
			var err error
			if r.CA, err = readCA(given.CA); errors.Is(err, os.ErrNotExist) && earlier.CAFiles[key] == given.CA {
				r.CA = earlier.Settings.Registries[key].CA
				g.Notes = append(g.Notes, fmt.Sprintf("%s: %s is gone; its authority stays in force, but the next start needs the file", field, given.CA))
			} else if err != nil {
				return g, &config.FieldError{Path: field, Problem: err.Error()}
			}
			g.CAFiles[key] = given.CA
		}
		g.Settings.Registries[key] = r
	}
	if cfg.HostCredentials {
		logins, notes, err := hostLogins(ctx, env, earlier.Settings.Logins)
		if err != nil {
			return g, &config.FieldError{Path: "images.hostCredentials", Problem: err.Error()}
		}
		g.Settings.Logins, g.Notes = logins, append(g.Notes, notes...)
	}
	return g, nil
}

func readCA(path string) ([]byte, error) {
	data, err := readFile(path)
	if err == nil && !x509.NewCertPool().AppendCertsFromPEM(data) {
		err = fmt.Errorf("%s holds no PEM certificate", path)
	}
	return data, err
}

// inherit returns the variables that say where the proxy and the logins are.
// One that env does not set keeps its earlier value, and an empty one clears it.
func inherit(earlier, env []string) (kept []string) {
	keep := func(name, value string, spellings ...string) {
		isSet := func(entry string) bool { key, _, _ := strings.Cut(entry, "="); return slices.Contains(spellings, key) }
		if !slices.ContainsFunc(env, isSet) {
			value = lookup(earlier, name)
		}
		if value != "" {
			kept = append(kept, name+"="+value)
		}
	}
	for _, name := range []string{"HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"} {
		keep(name, lookupEitherCase(env, name), name, strings.ToLower(name))
	}
	for _, name := range []string{"REGISTRY_AUTH_FILE", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "DOCKER_CONFIG", "HOME"} {
		path := lookup(env, name)
		if absolute, err := filepath.Abs(path); path != "" && err == nil {
			path = absolute
		}
		keep(name, path, name)
	}
	return kept
}

func lookupEitherCase(env []string, name string) string {
	return cmp.Or(lookup(env, name), lookup(env, strings.ToLower(name)))
}

// proxyFrom reads the proxy variables. A note never quotes a value, which may
// hold a password. A bad value does not replace an earlier one.
func proxyFrom(env []string, earlier registries.Proxy) (p registries.Proxy, notes []string) {
	read := func(name, earlier string) string {
		value := strings.TrimSpace(lookupEitherCase(env, name))
		if value == "" {
			return ""
		}
		if !strings.Contains(value, "://") {
			value = "http://" + value
		}
		u, err := url.Parse(value)
		if err != nil || u.Hostname() == "" || registries.DefaultPorts[u.Scheme] == "" {
			notes = append(notes, name+" is not an http, https or socks5 URL, so image pulls do not use it")
			return earlier
		}
		u.Host = registries.HostPort(u)
		return u.String()
	}
	p = registries.Proxy{HTTP: read("HTTP_PROXY", earlier.HTTP), HTTPS: read("HTTPS_PROXY", earlier.HTTPS), NoProxy: lookupEitherCase(env, "NO_PROXY")}
	return p, notes
}

func lookup(env []string, name string) string {
	for _, entry := range slices.Backward(env) {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

// readFile reads a small text file, without its byte order mark.
func readFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxFileSize+1))
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("%s is larger than %d MiB", path, maxFileSize>>20)
	}
	return []byte(strings.TrimPrefix(string(data), "\ufeff")), err
}
