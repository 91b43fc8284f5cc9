package images

import (
	_ "embed"

	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

//go:embed probe/main.go
var probeSource string

// Probe is the toolbox with the program in the folder probe. It idles.
var Probe = Image{
	Name:   "probe:1",
	Config: oci.ImageConfig{Env: []string{pathVariable}, Cmd: idle},
	Layers: []Layer{busyboxLayer, {Programs: map[string]string{"/bin/probe": probeSource}}},
}
