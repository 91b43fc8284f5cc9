package config

import (
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
)

// Images configures how the node pulls images. On a running cluster, kelp up
// applies these settings without a restart.
type Images struct {
	// Registries holds the settings for each registry. Name a registry as an image
	// reference does, such as docker.io or registry.example:5000.
	Registries map[string]Registry `json:"registries,omitempty"`
	// HostCredentials lets pulls use your Docker or Podman credentials. The node can
	// then read those credentials. Each kelp up picks up your latest logins.
	HostCredentials bool `json:"hostCredentials,omitempty"`
}

// Registry is the settings for one registry.
type Registry struct {
	// Mirrors are URLs to try, in order, before the registry itself. kelp adds /v2 to
	// a URL, unless its path has that already, as in https://harbor.example/v2/hub.
	Mirrors []string `json:"mirrors,omitempty"`
	// CA is the path on the host of a PEM file with the CA certificate for the
	// registry and its mirrors. Each kelp up reads the file again.
	CA string `json:"ca,omitempty"`
	// PlainHTTP makes kelp connect to the registry without TLS.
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

// LocalRegistry is the cluster's own image registry, at localhost on a control-plane
// node's host. Only you can push to it, and pods on every node can run its images under
// the same names. Control-plane nodes that have it keep copies of each other's images.
// On a running cluster, kelp up applies these settings without a restart.
type LocalRegistry struct {
	// Enabled turns the registry on, as `kelp up --registry` does.
	Enabled bool `json:"enabled,omitempty"`
	// Port is the registry's port on the host. By default kelp picks the first free
	// port from 5001 up, and keeps it.
	Port uint16 `json:"port,omitempty"`
}

// Host is the registry's part of an image's name.
func (r LocalRegistry) Host() string { return fmt.Sprint("localhost:", r.Port) }
