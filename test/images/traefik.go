package images

import (
	"context"
	"fmt"
	"os/exec"
	"regexp"
	"strings"

	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

// Traefik is the image that Traefik's chart runs, around this program. The tag is the
// program's version, since the chart chooses flags by it. It is no part of All.
func Traefik(ctx context.Context, program string) (Image, error) {
	said, err := output(exec.CommandContext(ctx, program, "version"))
	if err != nil {
		return Image{}, err
	}
	version := regexp.MustCompile(`\d+\.\d+\.\d+`).Find(said)
	if version == nil {
		return Image{}, fmt.Errorf("%s names no version in %q", program, said)
	}
	file, err := Copy(program, "/traefik", 0o755)
	return Image{
		Name:   "traefik:v" + string(version),
		Config: oci.ImageConfig{Entrypoint: []string{"/traefik"}},
		Layers: []Layer{{Packages: []string{"libc6"}, Files: skeleton}, {Files: []File{file}}},
	}, err
}

// ChartValues are the flags of helm that give a chart this image, from a registry.
func (im Image) ChartValues(registry string) []string {
	repository, tag, _ := strings.Cut(im.Name, ":")
	return []string{"--set", "image.registry=" + registry, "--set", "image.repository=" + repository, "--set", "image.tag=" + tag}
}
