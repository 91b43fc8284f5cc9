package images

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"kelp/internal/contract/registries"
)

// helperTimeout bounds a credential helper, which may wait for a locked keyring.
const helperTimeout = 20 * time.Second

// authFile is Docker's config.json or Podman's auth.json.
type authFile struct {
	Auths       map[string]registries.AuthEntry `json:"auths"`
	CredsStore  string                          `json:"credsStore"`
	CredHelpers map[string]string               `json:"credHelpers"`
}

// authPaths lists the files with logins, in Podman's order, which ends with
// Docker's. As there, a file that the user names is the only one.
func authPaths(env []string) []string {
	if named := lookup(env, "REGISTRY_AUTH_FILE"); named != "" {
		return []string{named}
	}
	under := func(dir, name string) string {
		if dir == "" {
			return ""
		}
		return filepath.Join(dir, name)
	}
	home := lookup(env, "HOME")
	return slices.DeleteFunc([]string{
		under(lookup(env, "XDG_RUNTIME_DIR"), "containers/auth.json"),
		under(cmp.Or(lookup(env, "XDG_CONFIG_HOME"), under(home, ".config")), "containers/auth.json"),
		under(cmp.Or(lookup(env, "DOCKER_CONFIG"), under(home, ".docker")), "config.json"),
	}, func(path string) bool { return path == "" })
}

// hostLogins gathers the user's logins. The first file that has one for a
// registry wins. A helper that fails costs a note, since the cluster may never
// need its registry, and the earlier logins that it may have given stay.
func hostLogins(ctx context.Context, env []string, earlier map[string]registries.Login) (map[string]registries.Login, []string, error) {
	logins := map[string]registries.Login{}
	add := func(server string, login registries.Login) {
		if key := loginKey(server); login != (registries.Login{}) && logins[key] == (registries.Login{}) {
			logins[key] = login
		}
	}
	var notes []string
	unlisted := false
	paths := authPaths(env)
	for _, path := range paths {
		data, err := readFile(path)
		if errors.Is(err, os.ErrNotExist) || (err == nil && len(bytes.TrimSpace(data)) == 0) {
			continue
		} else if err != nil {
			return nil, nil, err
		}
		var file authFile
		if err := json.Unmarshal(data, &file); err != nil {
			return nil, nil, fmt.Errorf("read %s: %w", path, err)
		}
		helpers := map[string]string{}
		if file.CredsStore != "" {
			var servers map[string]string
			if err := askHelper(ctx, env, file.CredsStore, "list", "", &servers); err != nil {
				notes, unlisted = append(notes, fmt.Sprintf("%s: %v; its logins were not read", path, err)), true
			}
			for server := range servers {
				helpers[server] = file.CredsStore
			}
		}
		maps.Copy(helpers, file.CredHelpers)
		for _, server := range slices.Sorted(maps.Keys(helpers)) {
			var answer struct{ Username, Secret string }
			if err := askHelper(ctx, env, helpers[server], "get", server, &answer); err != nil {
				notes = append(notes, fmt.Sprintf("%s: %v; the login for %s was not read", path, err, server))
				if !errors.Is(err, errNoLogin) {
					add(server, earlier[loginKey(server)])
				}
			} else if answer.Username == "<token>" {
				add(server, registries.Login{Secret: answer.Secret})
			} else {
				add(server, registries.Login(answer))
			}
		}
		for _, server := range slices.Sorted(maps.Keys(file.Auths)) {
			login, err := file.Auths[server].Login()
			if err != nil {
				return nil, nil, fmt.Errorf("read %s: %s: %w", path, server, err)
			}
			add(server, login)
		}
	}
	for server, login := range earlier {
		if unlisted {
			add(server, login)
		}
	}
	if len(logins) == 0 {
		notes = append(notes, "images.hostCredentials is set, but there is no login in "+strings.Join(paths, " or "))
	}
	return logins, notes, ctx.Err()
}

// LoginsFile returns the user's logins as one file in Docker's format, which needs no helper.
func LoginsFile(ctx context.Context, env []string) (data []byte, notes []string, _ error) {
	logins, notes, err := hostLogins(ctx, env, nil)
	if err != nil {
		return nil, nil, err
	}
	file := authFile{Auths: map[string]registries.AuthEntry{}}
	for key, login := range logins {
		// With no user, the secret is read back as a token.
		file.Auths[key] = registries.AuthEntry{Username: login.Username, Password: login.Secret}
	}
	data, err = json.Marshal(file)
	return data, notes, err
}

// loginKey turns a file's key into ours. One with a scheme is Docker's, where
// the path names the API's version and not a repository.
func loginKey(server string) string {
	if _, rest, ok := strings.Cut(server, "://"); ok {
		server, _, _ = strings.Cut(rest, "/")
	}
	return registries.Canonical(server)
}

// errNoLogin is a helper's answer for a registry that the user has logged out of.
var errNoLogin = errors.New("has no such login")

// askHelper speaks the protocol of Docker's credential helpers.
func askHelper(ctx context.Context, env []string, helper, verb, input string, answer any) error {
	name := "docker-credential-" + helper
	var program string
	for _, dir := range filepath.SplitList(lookup(env, "PATH")) {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil && filepath.IsAbs(dir) && !strings.Contains(helper, "/") {
			program = path
			break
		}
	}
	if program == "" {
		return fmt.Errorf("%s is not on PATH", name)
	}
	ctx, cancel := context.WithTimeout(ctx, helperTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, verb)
	cmd.Env, cmd.Stdin, cmd.WaitDelay = env, strings.NewReader(input), time.Second
	// What a helper prints may be a secret, so no error quotes it.
	output, err := cmd.Output()
	if err != nil && string(bytes.TrimSpace(output)) == "credentials not found in native keychain" {
		return fmt.Errorf("%s %w", name, errNoLogin)
	} else if err != nil {
		return fmt.Errorf("%s %s: %w", name, verb, cmp.Or(ctx.Err(), err))
	}
	if json.Unmarshal(output, answer) != nil {
		return fmt.Errorf("%s %s did not print the JSON that Docker expects", name, verb)
	}
	return nil
}
