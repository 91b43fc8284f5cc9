package image

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/distribution/reference"

	"kelp/internal/contract/nodefs"
)

// awaitedFolder has a file for each name whose image is on its way from another node.
// Until it is here, a pod would get an older one, or a stranger's from a registry.
// The file is empty, or says why the last try failed.
const awaitedFolder = nodefs.Run + "/awaited-images"

// SetAwaited holds back the pods that use these names, and no others. The load of a name ends that.
func SetAwaited(names []string) error {
	if err := os.MkdirAll(awaitedFolder, 0o700); err != nil {
		return err
	}
	ended, _ := filepath.Glob(awaitedFolder + "/*")
	for _, name := range names {
		file := fileFor(awaitedFolder, name)
		if err := os.WriteFile(file, nil, 0o600); err != nil {
			return err
		}
		ended = slices.DeleteFunc(ended, func(other string) bool { return other == file })
	}
	for _, file := range ended {
		if err := os.RemoveAll(file); err != nil {
			return err
		}
	}
	return nil
}

// FailAwaited tells the pods that wait for a name why its image has not come.
func FailAwaited(name string, cause error) {
	_ = os.WriteFile(fileFor(awaitedFolder, name), []byte(cause.Error()), 0o600) // They wait all the same.
}

// Await returns once the image that a pod means by ref is not on its way.
func Await(ctx context.Context, ref string) error {
	named, err := reference.ParseDockerRef(ref)
	for err == nil {
		var cause []byte
		if cause, err = os.ReadFile(fileFor(awaitedFolder, named.String())); len(cause) > 0 {
			return fmt.Errorf("this node has not yet got the cluster's image %s: %s", named, cause)
		} else if err == nil {
			select {
			case <-ctx.Done():
				return fmt.Errorf("the cluster's image %s is still on its way to this node", named)
			case <-time.After(50 * time.Millisecond):
			}
		}
	}
	return nil
}
