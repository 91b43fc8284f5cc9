package images

import oci "github.com/opencontainers/image-spec/specs-go/v1"

// Python is Debian with python3. It idles, and is no part of All.
var Python = Image{
	Name:   "python:1",
	Config: oci.ImageConfig{Env: []string{pathVariable}, Cmd: idle},
	Layers: []Layer{debianLayer, {Packages: []string{"python3"}, Over: basePackages, Except: []string{"*perl*", "debconf", "usrmerge"}}},
}
