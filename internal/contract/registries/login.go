package registries

import (
	"encoding/base64"
	"errors"
	"strings"
)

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

// Login returns the user's login with the longest key that covers a repository.
func (s *Settings) Login(repository string) Login {
	for key := Canonical(repository); ; {
		i := strings.LastIndexByte(key, '/')
		if login, ok := s.Logins[key]; ok || i < 0 {
			return login
		}
		key = key[:i]
	}
}
