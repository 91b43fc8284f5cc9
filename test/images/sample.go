package images

import (
	"crypto/sha256"
	"fmt"
	"strings"

	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

// CheckSample is a shell command that fails unless each file of a Sample is whole.
const CheckSample = `test -s /sums/0 && cat /sums/* | sha256sum -c >/dev/null`

// Sample is a toolbox that shares no layer with another. Each of its layers has
// files below /files, which CheckSample knows.
func Sample(name string, layers int) Image {
	im := Image{Name: name, Config: oci.ImageConfig{Env: []string{pathVariable}, Cmd: idle}}
	for i := range layers {
		var layer Layer
		var sums strings.Builder
		for j := range 100 {
			path := fmt.Sprintf("/files/%d/%d", i, j)
			content := strings.Repeat(name+path, 1+j*j/10)
			layer.Files = append(layer.Files, File{Path: path, Content: content})
			fmt.Fprintf(&sums, "%x  %s\n", sha256.Sum256([]byte(content)), path)
		}
		layer.Files = append(layer.Files, File{Path: fmt.Sprint("/sums/", i), Content: sums.String()})
		if i == 0 {
			layer.Busybox, layer.Files = true, append(layer.Files, skeleton...)
		}
		im.Layers = append(im.Layers, layer)
	}
	return im
}
