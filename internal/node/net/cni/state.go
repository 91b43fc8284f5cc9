package cni

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/atomicfile"
)

// State is the folder in which the plugin records what it did.
type State string

// NodeState is a node's State. It is in memory and so ends with the links that
// it describes: a crash leaks no address.
const NodeState State = nodefs.Run + "/cni"

// Attachment is one pod sandbox's place in the node's network.
type Attachment struct {
	// Link is the node's end of the pod's veth pair.
	Link      string `json:"link"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// UID is the kubelet's, which for a static pod is not its mirror's.
	UID       string       `json:"uid"`
	Addrs     []netip.Addr `json:"addrs"`
	HostPorts []HostPort   `json:"hostPorts,omitempty"`
	Created   time.Time    `json:"created"`
	// Leaving is set once the host ports are to close. They stay listed, so that
	// a DEL which fails is finished by the next.
	Leaving bool `json:"leaving,omitempty"`
	// Program is set in place of Name and UID for a program of kelp connect.
	Program *Program `json:"program,omitempty"`
}

// Is reports whether a belongs to the Pod object with this UID and these annotations.
func (a Attachment) Is(uid string, annotations map[string]string) bool {
	return a.UID == uid || a.UID != "" && a.UID == annotations["kubernetes.io/config.mirror"]
}

func (s State) pods() string { return filepath.Join(string(s), "pods") }

// Attachment reads the record of the pod behind a link.
func (s State) Attachment(link string) (Attachment, error) {
	var a Attachment
	path := filepath.Join(s.pods(), link)
	data, err := os.ReadFile(path)
	if err != nil {
		return a, err
	}
	if err := json.Unmarshal(data, &a); err != nil {
		return a, fmt.Errorf("read %s: %w", path, err)
	}
	return a, nil
}

// Attachments reads every record, in the order of the links' names.
func (s State) Attachments() ([]Attachment, error) {
	return s.attachments(func(link string) bool { return strings.HasPrefix(link, nodefs.PodLinkPrefix) })
}

func (s State) attachments(wanted func(link string) bool) ([]Attachment, error) {
	entries, err := os.ReadDir(s.pods())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var all []Attachment
	for _, e := range entries {
		if !wanted(e.Name()) {
			continue
		}
		a, err := s.Attachment(e.Name())
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, err
		}
		all = append(all, a)
	}
	return all, nil
}

func (s State) save(a Attachment) error {
	data, err := json.Marshal(a)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(s.pods(), 0o700); err != nil {
		return err
	}
	return atomicfile.Write(filepath.Join(s.pods(), a.Link), data, 0o600)
}

func (s State) remove(link string) error {
	return os.RemoveAll(filepath.Join(s.pods(), link))
}
