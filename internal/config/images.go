package config

import (
	"errors"
	"maps"
	"net/url"
	"slices"
)

// Images configures how the node pulls images.
type Images struct {
	// Registries holds settings by registry, named as in an image reference:
	// docker.io, or registry.example:5000.
	Registries map[string]Registry `json:"registries,omitempty"`
	// HostCredentials lets pulls use your Docker or Podman logins. The node can then
	// read them.
	HostCredentials bool `json:"hostCredentials,omitempty"`
}

// Registry is the settings for one registry.
type Registry struct {
	// Mirrors are URLs to try, in order, before the registry itself.
	Mirrors []string `json:"mirrors,omitempty"`
	// CA is a PEM file on the host with the authority of the registry and its
	// mirrors.
	CA string `json:"ca,omitempty"`
	// PlainHTTP reaches the registry without TLS.
	PlainHTTP bool `json:"plainHTTP,omitempty"`
}

var isRegistryName = pattern(`^([A-Za-z0-9][A-Za-z0-9._-]*|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?$`)

func (im *Images) validate() error {
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(im.Registries)) {
		path := "images.registries." + name
		if !isRegistryName(name) {
			errs = append(errs, fieldErrorf(path, "name a registry as HOST or HOST:PORT, with no scheme or path"))
		}
		for _, mirror := range im.Registries[name].Mirrors {
			if u, err := url.Parse(mirror); err != nil || u.Host == "" || (u.Scheme != "http" && u.Scheme != "https") {
				errs = append(errs, fieldErrorf(path+".mirrors", "%q is not an http or https URL", mirror))
			}
		}
	}
	return errors.Join(errs...)
}

func (im *Images) resolvePaths(dir, home string) {
	for name, r := range im.Registries {
		r.CA = resolvePath(r.CA, dir, home)
		im.Registries[name] = r
	}
}
