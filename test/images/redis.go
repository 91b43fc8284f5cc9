package images

import oci "github.com/opencontainers/image-spec/specs-go/v1"

// Redis has redis-server and redis-cli. It runs as user 999.
var Redis = Image{
	Name:   "redis:1",
	Config: oci.ImageConfig{Env: []string{pathVariable}, User: "999:999", Cmd: []string{"redis-server"}},
	Layers: []Layer{debianLayer, {
		Packages: []string{"redis-server"}, Over: basePackages,
		Except: []string{"*perl*", "adduser", "passwd", "debconf", "init-system-helpers", "usrmerge"},
	}},
}
