package image

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/content"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/api/resource"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
)

const (
	// defaultEviction is the free space below which the kubelet evicts pods,
	// unless the user's settings say otherwise.
	defaultEviction = "256Mi"
	// margin is for what a load writes between two looks at the disk.
	margin = 32 << 20
	// fastestWrite, in bytes a second, bounds how soon the disk could fill.
	fastestWrite = 4 << 30
)

// room keeps a load from filling the disk so far that pods are evicted.
type room struct {
	// reserve must stay free.
	reserve int64
	free    func() (int64, error)
	// reclaim frees what nobody needs. It runs before a load is refused.
	reclaim func()
}

func newRoom(n *plan.Node, reclaim func()) (room, error) {
	var disk unix.Statfs_t
	if err := unix.Statfs(nodefs.ContainerdRoot, &disk); err != nil {
		return room{}, fmt.Errorf("measure the disk: %w", err)
	}
	return room{
		reserve: evictionThreshold(n.Config.Kubelet.Config, int64(disk.Blocks)*disk.Frsize) + margin,
		reclaim: sync.OnceFunc(reclaim),
		free: func() (int64, error) {
			var disk unix.Statfs_t
			err := unix.Statfs(nodefs.ContainerdRoot, &disk)
			return int64(disk.Bavail) * disk.Frsize, err
		},
	}, nil
}

// evictionThreshold is the most free space at which the kubelet evicts pods.
func evictionThreshold(settings map[string]any, capacity int64) (most int64) {
	for _, kind := range []string{"evictionHard", "evictionSoft"} {
		thresholds, _ := settings[kind].(map[string]any)
		for _, signal := range []string{"nodefs.available", "imagefs.available"} {
			value, set := thresholds[signal]
			if !set && kind == "evictionHard" {
				value = defaultEviction
			}
			// The kubelet has refused what does not parse, and takes 100% for "never".
			text, _ := value.(string)
			if share, ok := strings.CutSuffix(text, "%"); !ok {
				bytes, _ := resource.ParseQuantity(text)
				most = max(most, bytes.Value())
			} else if percent, _ := strconv.ParseFloat(share, 64); percent < 100 {
				most = max(most, int64(percent/100*float64(capacity)))
			}
		}
	}
	return most
}

// noRoom is the refusal of a load.
type noRoom struct{ needed, free, reserve int64 }

func (e noRoom) Error() string {
	cause := fmt.Sprintf("the load needs at least %d MiB more, and the disk has %d MiB free", (e.needed+1<<20-1)>>20, e.free>>20)
	if e.needed == 0 {
		cause = fmt.Sprintf("the load was stopped with %d MiB free", e.free>>20)
	}
	return fmt.Sprintf("not enough disk space: %s; %d MiB must stay free, so that no pod is evicted. "+
		"An image takes its archive's size, and its unpacked size besides. Free some space, or remove images with kelp image rm", cause, e.reserve>>20)
}

// need fails unless so many more bytes fit, after reclaiming if they do not.
func (r room) need(bytes int64) error {
	if _, err := r.spare(bytes); err == nil {
		return nil
	}
	r.reclaim()
	_, err := r.spare(bytes)
	return err
}

// spare returns what would be left over after so many more bytes, or fails if they do not fit.
func (r room) spare(bytes int64) (int64, error) {
	free, err := r.free()
	if err != nil {
		return 0, fmt.Errorf("measure the disk: %w", err)
	} else if free-r.reserve < bytes {
		return 0, noRoom{bytes, free, r.reserve}
	}
	return free - r.reserve - bytes, nil
}

// watch ends a load when the room does. How far a compressed layer grows is not
// known beforehand, nor what other nodes write to the same disk, and no event
// says that a disk is filling. It reclaims nothing: the load would write on meanwhile.
func (r room) watch(ctx context.Context, stop context.CancelCauseFunc) {
	for {
		spare, err := r.spare(0)
		if err != nil {
			stop(err)
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(2*time.Millisecond + time.Duration(float64(spare)/fastestWrite*float64(time.Second))):
		}
	}
}

// fitted is a store that refuses a blob for which there is no room, before its first byte.
type fitted struct {
	content.Store
	room room
}

func (s fitted) Writer(ctx context.Context, opts ...content.WriterOpt) (content.Writer, error) {
	var blob content.WriterOpts
	for _, opt := range opts {
		if err := opt(&blob); err != nil {
			return nil, err
		}
	}
	if err := s.room.need(blob.Desc.Size); err != nil {
		return nil, err
	}
	return s.Store.Writer(ctx, opts...)
}
