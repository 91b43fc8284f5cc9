package hostfiles

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	"tags.cncf.io/container-device-interface/pkg/cdi"
	specs "tags.cncf.io/container-device-interface/specs-go"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/sys/subpath"
)

// addDevices gives the node a spec for each device, and the files that it names.
func (s *Set) addDevices(c config.CDI) error {
	dirs := c.SpecDirs
	if len(dirs) == 0 {
		dirs = cdi.DefaultSpecDirs
	}
	known, err := cdi.NewCache(cdi.WithSpecDirs(dirs...), cdi.WithAutoRefresh(false))
	if err != nil {
		return fmt.Errorf("cdi.specDirs: %w", err)
	}
	// Containerd applies a spec's common edits once, so its devices stay together.
	chosen := map[string]*specs.Spec{}
	for _, name := range c.Devices {
		device := known.GetDevice(name)
		if device == nil {
			return unknownDevice(name, dirs, known)
		}
		source := device.GetSpec()
		spec := chosen[source.GetPath()]
		if spec == nil {
			spec = &specs.Spec{Version: source.Version, Kind: source.Kind, ContainerEdits: source.ContainerEdits}
			chosen[source.GetPath()] = spec
			err = s.addEdits(&spec.ContainerEdits)
		}
		if err = errors.Join(err, s.addEdits(&device.ContainerEdits)); err != nil {
			return fmt.Errorf("cdi.devices: %s, in %s: %w", name, source.GetPath(), err)
		}
		spec.Devices = append(spec.Devices, *device.Device)
	}
	for i, path := range slices.Sorted(maps.Keys(chosen)) {
		data, err := json.Marshal(chosen[path])
		if err != nil {
			return err
		}
		s.Files[fmt.Sprintf("%s/kelp-%d.json", cdi.DefaultStaticDir, i)] = plan.File{Data: data}
	}
	return nil
}

func unknownDevice(name string, dirs []string, known *cdi.Cache) error {
	errs := []error{fmt.Errorf("cdi.devices: no spec in %s has %s; the devices there are: %s",
		strings.Join(dirs, " or "), name, cmp.Or(strings.Join(known.ListDevices(), ", "), "none"))}
	faults := known.GetErrors()
	for _, path := range slices.Sorted(maps.Keys(faults)) {
		errs = append(errs, faults[path]...)
	}
	return errors.Join(errs...)
}

// addEdits borrows each file that e names, and makes e name it as the node does.
func (s *Set) addEdits(e *specs.ContainerEdits) (err error) {
	if e.IntelRdt != nil || len(e.NetDevices) > 0 {
		return errors.New("only the host's root can give a pod an RDT class or a network device")
	}
	// These are the host's groups, which do not exist in the node.
	e.AdditionalGIDs = nil
	if e.DeviceNodes, err = s.addDeviceNodes(e.DeviceNodes); err != nil {
		return err
	}
	for _, m := range e.Mounts {
		if m.Type != "" && m.Type != "bind" {
			continue
		}
		if m.HostPath, err = s.addPath(m.HostPath, slices.Contains(m.Options, "ro")); err != nil {
			return err
		}
	}
	for _, hook := range e.Hooks {
		s.addSystem()
		s.addLdconfig()
		if hook.Path, err = s.addPath(hook.Path, true); err != nil {
			return err
		}
	}
	return nil
}

// addLdconfig gives NVIDIA's hook the program that it expects in /sbin, which in the
// node is /bin. On Ubuntu, the first of the two is a script that runs the second.
func (s *Set) addLdconfig() {
	for _, name := range []string{"ldconfig", "ldconfig.real"} {
		if real, err := filepath.EvalSymlinks("/sbin/" + name); err == nil {
			s.add(config.Mount{Host: real, Node: "/bin/" + name, ReadOnly: true})
		}
	}
}

// addDeviceNodes returns those that the pod gets. A GPU's spec also lists its nodes
// for graphics, which few users may open and which computing does not need.
func (s *Set) addDeviceNodes(all []*specs.DeviceNode) (usable []*specs.DeviceNode, _ error) {
	var closed error
	for _, node := range all {
		switch err := s.addDeviceNode(node); {
		case err == nil:
			usable = append(usable, node)
		case errors.Is(err, os.ErrPermission) && strings.HasPrefix(node.Path, "/dev/dri/"):
			closed = err
			s.Notes = append(s.Notes, fmt.Sprintf("pods do not get %s, which only graphics and video need: %v", node.Path, err))
		default:
			return nil, err
		}
	}
	if len(usable) == 0 {
		return nil, closed
	}
	return usable, nil
}

// addDeviceNode puts a device where the pod wants it. A rootless runtime cannot
// make a device node, and binds the node's file of the same name.
func (s *Set) addDeviceNode(node *specs.DeviceNode) error {
	host, path := cmp.Or(node.HostPath, node.Path), filepath.Clean(node.Path)
	var st unix.Stat_t
	if err := unix.Stat(host, &st); err != nil {
		return &os.PathError{Op: "find the device", Path: host, Err: err}
	}
	switch kind := st.Mode & unix.S_IFMT; {
	case kind != unix.S_IFCHR && kind != unix.S_IFBLK:
		return fmt.Errorf("%s is not a device", host)
	case !strings.HasPrefix(path, "/dev/"):
		return fmt.Errorf("the device's path in a pod, %s, is not in /dev", node.Path)
	case slices.ContainsFunc(s.Mounts, func(m config.Mount) bool { return m.Node == path && m.Host != host }):
		return fmt.Errorf("another device of the list is at %s too", path)
	}
	access := uint32(unix.R_OK | unix.W_OK)
	// NVIDIA's capabilities are devices that nobody may write to.
	if node.Permissions == "r" || st.Mode&0o222 == 0 {
		access = unix.R_OK
	}
	if err := unix.Access(host, access); err != nil {
		return fmt.Errorf("you may not open %s (%w); ask the admin for access, such as by setfacl -m u:%d:rw %[1]s", host, err, os.Getuid())
	}
	if note := host + " is not open to everyone, so a pod can open it only as root, without hostUsers: false, and only if it is yours by owner or ACL: a pod has none of your groups"; st.Mode&access != access && !slices.Contains(s.Notes, note) {
		s.Notes = append(s.Notes, note)
	}
	s.add(config.Mount{Host: host, Node: path})
	node.HostPath = ""
	return nil
}

// addPath borrows a file or folder, and returns its path in the node.
func (s *Set) addPath(host string, readOnly bool) (string, error) {
	if !filepath.IsAbs(host) {
		return "", fmt.Errorf("the path %q does not start with /", host)
	}
	real, err := filepath.EvalSymlinks(host)
	if err != nil {
		return "", err
	}
	// A GPU's spec names a hundred libraries, and one mount holds them all.
	if subpath.Within(real, "/usr") {
		s.addSystem()
		return real, nil
	}
	access := map[bool]string{true: "ro", false: "rw"}[readOnly]
	m := config.Mount{Host: real, Node: filepath.Join(nodefs.HostFiles, access, real), ReadOnly: readOnly}
	s.add(m)
	return m.Node, nil
}
