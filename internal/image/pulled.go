package image

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/distribution/reference"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"

	"kelp/internal/layout"
	"kelp/internal/plan"
)

const verificationPolicy = "imagePullCredentialsVerificationPolicy"

// pullCaveat says why the kubelet would pass over a loaded image, if it would:
// one that it has pulled it hands out only under the names that it pulled.
func pullCaveat(n *plan.Node, img archived) string {
	if n.Config.Kubelet.Config[verificationPolicy] == string(kubeletv1beta1.NeverVerify) {
		return ""
	}
	var record kubeletv1beta1.ImagePulledRecord
	data, err := os.ReadFile(fmt.Sprintf("%s/image_manager/pulled/sha256-%x", layout.KubeletRoot, sha256.Sum256([]byte(img.id))))
	if err != nil || json.Unmarshal(data, &record) != nil {
		return ""
	}
	pulled := slices.Sorted(maps.Keys(record.CredentialMapping))
	if len(pulled) == 0 || slices.ContainsFunc(pulled, func(name string) bool { return repository(name) == repository(img.Name) }) {
		return ""
	}
	return fmt.Sprintf("the kubelet has pulled the same image from %s, so it will want to pull %s too; use the pulled name, or set kubelet.config.%s: %s",
		pulled[0], img.Name, verificationPolicy, kubeletv1beta1.NeverVerify)
}

func repository(name string) string {
	if ref, err := reference.ParseNormalizedNamed(name); err == nil {
		return ref.Name()
	}
	return name
}
