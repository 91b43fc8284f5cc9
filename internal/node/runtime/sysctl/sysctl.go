// Package sysctl says whether a pod's sysctl can be set in this node. That
// depends on the kernel, which hides some from a user namespace and makes others
// read-only there, so each is tried in namespaces that are then thrown away.
package sysctl

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
	upstream "k8s.io/component-helpers/node/util/sysctl"

	"kelp/internal/contract/config"
)

// Check returns why a pod of the runtime handler cannot have the sysctl, or nil
// if it can.
func Check(handler, name, value string) error {
	namespace, dotted, _ := upstream.GetNamespace(name)
	path := strings.Map(swapDotsAndSlashes, dotted)
	switch {
	case handler == config.GVisorHandler:
		return errors.New("gVisor's kernel takes no sysctls from a pod's spec")
	case namespace == upstream.UnknownNamespace || !filepath.IsLocal(path) || path != filepath.Clean(path):
		return errors.New("it belongs to the whole host, and only the host's root may set it")
	}
	// The trial has no link but lo, which has the same settings as a pod's link.
	path = strings.Replace(path, "/eth0/", "/lo/", 1)
	err, trial := try(filepath.Join("/proc/sys", path), value)
	switch {
	case trial != nil, err == nil:
		return nil // In doubt, the runtime has the last word.
	case errors.Is(err, fs.ErrNotExist):
		return errors.New("the kernel has no such setting in a pod's namespaces")
	case errors.Is(err, fs.ErrPermission):
		return errors.New("the kernel lets only the host's root set it")
	case dotted == "net.ipv4.ping_group_range":
		return fmt.Errorf("%q is not a range of the node's groups; every group of a pod may ping without it", value)
	}
	return fmt.Errorf("the kernel refuses the value %q", value)
}

func swapDotsAndSlashes(r rune) rune {
	switch r {
	case '.':
		return '/'
	case '/':
		return '.'
	}
	return r
}

// try writes the file from new namespaces. trial says why there were none.
func try(path, value string) (result, trial error) {
	done := make(chan struct{})
	go func() {
		// Never unlocked: the thread and its namespaces end with the goroutine.
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread cannot end, and /proc/self shows its namespaces.
			result, trial = try(path, value)
			runtime.UnlockOSThread()
		} else if trial = unix.Unshare(unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS); trial == nil {
			result = write(path, value)
		}
		close(done)
	}()
	<-done
	return result, trial
}

func write(path, value string) error {
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = f.WriteString(value)
	return err
}
