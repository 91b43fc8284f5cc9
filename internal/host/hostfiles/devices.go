package hostfiles

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
	"tags.cncf.io/container-device-interface/pkg/cdi"
	specs "tags.cncf.io/container-device-interface/specs-go"

	"kelp/internal/contract/config"
	"kelp/internal/contract/plan"
	"kelp/internal/sys/subpath"
)

const (
	// maxDeviceFiles bounds one folder, since each file is a mount in the node and in the pod.
	maxDeviceFiles = 256
	// fabricMemory is a limit of locked memory below which RDMA programs soon fail.
	fabricMemory = 256 << 20
	rdmaDevices  = "/dev/infiniband"
)

// addPlainDevices writes the CDI specs that the host lacks.
func (s *Set) addPlainDevices(devices []config.Device) error {
	for i, d := range devices {
		nodes, err := s.addDeviceFiles(filepath.Clean(d.Path))
		if err != nil {
			return fmt.Errorf("devices[%d]: %w", i, err)
		}
		data, err := json.Marshal(specs.Spec{Version: "0.5.0", Kind: d.Resource(), Devices: []specs.Device{
			{Name: config.WholeDevice, ContainerEdits: specs.ContainerEdits{DeviceNodes: nodes}},
		}})
		if err != nil {
			return err
		}
		s.Files[fmt.Sprintf("%s/kelp-plain-%d.json", cdi.DefaultStaticDir, i)] = plan.File{Data: data}
		var limit unix.Rlimit
		if subpath.Within(filepath.Clean(d.Path), rdmaDevices) && unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil && limit.Max < fabricMemory {
			s.Notes = append(s.Notes, fmt.Sprintf("you may lock only %d KiB of memory, and so may pods, which is too little for most RDMA programs; "+
				"ask the admin for an unlimited memlock, in limits.conf or in the batch system", limit.Max>>10))
		}
	}
	return nil
}

// addDeviceFiles borrows a device, or those in a folder that the user may open.
// A fabric's folder also has files for its administrator.
func (s *Set) addDeviceFiles(path string) (nodes []*specs.DeviceNode, _ error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		node := &specs.DeviceNode{Path: path}
		return append(nodes, node), s.addDeviceNode(node)
	}
	var closed []string
	var refusal error
	err := fs.WalkDir(os.DirFS(path), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.Type()&fs.ModeDevice == 0 {
			return err
		}
		node := &specs.DeviceNode{Path: filepath.Join(path, name)}
		if err := s.addDeviceNode(node); errors.Is(err, os.ErrPermission) {
			closed, refusal = append(closed, name), err
		} else if err != nil {
			return err
		} else if nodes = append(nodes, node); len(nodes) > maxDeviceFiles {
			return fmt.Errorf("it has more than %d devices; name those that pods need", maxDeviceFiles)
		}
		return nil
	})
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s: %w", path, err)
	case len(nodes) == 0:
		return nil, cmp.Or(refusal, fmt.Errorf("%s holds no device", path))
	case len(closed) > 0:
		s.Notes = append(s.Notes, fmt.Sprintf("pods do not get these files of %s, which you may not open: %s", path, strings.Join(closed, ", ")))
	}
	return nodes, nil
}
