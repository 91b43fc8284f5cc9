package image

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"

	"kelp/internal/contract/nodefs"
)

// PullIntents is the folder where the kubelet notes each pull that it has begun.
const PullIntents = nodefs.KubeletRoot + "/image_manager/pulling"

// PullRecord is the file where the kubelet notes who may use an image that it pulled.
func PullRecord(id string) string {
	return fmt.Sprintf("%s/image_manager/pulled/sha256-%x", nodefs.KubeletRoot, sha256.Sum256([]byte(id)))
}

// ForgetCutPulls removes the kubelet's notes of the pulls that a crash ended
// with no image. It would keep them, and want to pull an image that is later
// loaded under such a name.
func ForgetCutPulls(ctx context.Context, store images.Store) error {
	files, err := filepath.Glob(PullIntents + "/*")
	for _, file := range files {
		data, err := os.ReadFile(file)
		if err != nil {
			return err
		}
		var intent kubeletv1beta1.ImagePullIntent
		_ = json.Unmarshal(data, &intent) // A damaged one names no image.
		if ref, err := reference.ParseDockerRef(intent.Image); err == nil {
			if img, err := store.Get(ctx, ref.String()); !errdefs.IsNotFound(err) && !IsLoaded(img) {
				continue
			}
		}
		if err := os.Remove(file); err != nil {
			return err
		}
	}
	return err
}

// Pull pulls images with the cluster's own logins, and returns their names.
func Pull(ctx context.Context, names []string) (pulled []string, _ error) {
	s, err := connect()
	if err != nil {
		return nil, err
	}
	defer s.Close()
	for _, name := range names {
		if loaded, err := FindLoaded(ctx, s.ImageService(), name); err != nil || loaded != "" {
			return pulled, cmp.Or(err, fmt.Errorf("pods get a loaded image as %s; to pull it, remove that with kelp image rm", name))
		}
		if _, err := s.cri.PullImage(ctx, &cri.PullImageRequest{Image: &cri.ImageSpec{Image: name}}); err != nil {
			return pulled, errors.New(status.Convert(err).Message())
		}
		pulled = append(pulled, name)
	}
	return pulled, nil
}
