package registry

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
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
)

// helperTimeout bounds a credential helper, which may wait for a locked keyring.
const helperTimeout = 20 * time.Second

// Login is a user and password. With no user, the secret is a refresh token.
type Login struct {
	Username string `json:"username,omitempty"`
	Secret   string `json:"secret,omitempty"`
}

// AuthEntry is a login as Docker, Podman and CRI write it.
type AuthEntry struct {
	Auth          string `json:"auth"`
	Username      string `json:"username"`
	Password      string `json:"password"`
	IdentityToken string `json:"identitytoken"`
}

// Login returns the login that the entry spells, which may be the zero one.
func (e AuthEntry) Login() (Login, error) {
	switch {
	case e.IdentityToken != "":
		return Login{Secret: e.IdentityToken}, nil
	case e.Auth == "":
		return Login{e.Username, e.Password}, nil
	}
	plain, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(e.Auth, "="))
	user, password, ok := strings.Cut(string(plain), ":")
	if err != nil || !ok {
		return Login{}, errors.New("auth is not USER:PASSWORD in base64")
	}
	return Login{user, password}, nil
}

// login returns the user's login with the longest key that covers a repository.
func (s *Settings) login(repository string) Login {
	for key := canonical(repository); ; {
		i := strings.LastIndexByte(key, '/')
		if login, ok := s.Logins[key]; ok || i < 0 {
			return login
		}
		key = key[:i]
	}
}

// authFile is Docker's config.json or Podman's auth.json.
type authFile struct {
	Auths       map[string]AuthEntry `json:"auths"`
	CredsStore  string               `json:"credsStore"`
	CredHelpers map[string]string    `json:"credHelpers"`
}

// authPaths lists the files with logins, in Podman's order, which ends with Docker's.
func authPaths(env []string) []string {
	under := func(dir, name string) string {
		if dir == "" {
			return ""
		}
		return filepath.Join(dir, name)
	}
	home := lookup(env, "HOME")
	return slices.DeleteFunc([]string{
		lookup(env, "REGISTRY_AUTH_FILE"),
		under(lookup(env, "XDG_RUNTIME_DIR"), "containers/auth.json"),
		under(cmp.Or(lookup(env, "XDG_CONFIG_HOME"), under(home, ".config")), "containers/auth.json"),
		under(cmp.Or(lookup(env, "DOCKER_CONFIG"), under(home, ".docker")), "config.json"),
	}, func(path string) bool { return path == "" })
}

// hostLogins gathers the user's logins. The first file that has one for a
// registry wins. A helper that fails costs a note, since the cluster may never
// need its registry.
func hostLogins(ctx context.Context, env []string) (map[string]Login, []string, error) {
	logins := map[string]Login{}
	add := func(server string, login Login) {
		if key := loginKey(server); login != (Login{}) && logins[key] == (Login{}) {
			logins[key] = login
		}
	}
	var notes []string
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
				notes = append(notes, fmt.Sprintf("%s: %v; its logins are left out", path, err))
			}
			for server := range servers {
				helpers[server] = file.CredsStore
			}
		}
		maps.Copy(helpers, file.CredHelpers)
		for _, server := range slices.Sorted(maps.Keys(helpers)) {
			var answer struct{ Username, Secret string }
			if err := askHelper(ctx, env, helpers[server], "get", server, &answer); err != nil {
				notes = append(notes, fmt.Sprintf("%s: %v; the login for %s is left out", path, err, server))
			} else if answer.Username == "<token>" {
				add(server, Login{Secret: answer.Secret})
			} else {
				add(server, Login(answer))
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
	if len(logins) == 0 {
		notes = append(notes, "images.hostCredentials is set, but there is no login in "+strings.Join(paths, " or "))
	}
	return logins, notes, ctx.Err()
}

// loginKey turns a file's key into ours. One with a scheme is Docker's, where
// the path names the API's version and not a repository.
func loginKey(server string) string {
	if _, rest, ok := strings.Cut(server, "://"); ok {
		server, _, _ = strings.Cut(rest, "/")
	}
	return canonical(server)
}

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
	if err != nil {
		return fmt.Errorf("%s %s: %w", name, verb, cmp.Or(ctx.Err(), err))
	}
	if json.Unmarshal(output, answer) != nil {
		return fmt.Errorf("%s %s did not print the JSON that Docker expects", name, verb)
	}
	return nil
}
