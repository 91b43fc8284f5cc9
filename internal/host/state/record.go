package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"time"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/config"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/rotation"
	"kelp/internal/host/sandbox/userns"
	"kelp/internal/sys/atomicfile"
)

// Format is the newest version of the state folder. Format 2 is that of a node
// that has joined, or has an Origin, which an older kelp would start as another.
// Format 3 is that of a node in an unfinished rotation, of whose keys an older kelp would
// use only some, and of a control-plane node after one, whose authority it would rename.
// Every other folder is still written in format 1.
const Format = 3

// ErrNewer means that a later kelp wrote the folder.
var ErrNewer = errors.New("it was written by a newer kelp")

// ErrDamaged means that the record is lost, or is not one that a kelp wrote.
var ErrDamaged = errors.New("is damaged")

// Record is what kelp remembers about a cluster. Only the holder of the node's
// lock writes it.
type Record struct {
	Format  int       `json:"format"`
	Name    string    `json:"name"`
	Created time.Time `json:"created"`
	// Kubernetes is the version that last started on the data. The first release
	// wrote none.
	Kubernetes string `json:"kubernetes,omitempty"`
	// Addresses are fixed, since stored objects refer to them.
	Addresses addrs.Plan `json:"addresses"`
	APIPort   uint16     `json:"apiPort"`
	// Advertised is where other hosts reached the API at the last start, if they could.
	Advertised netip.AddrPort `json:"advertised,omitzero"`
	// Config is the last settings with which the cluster started.
	Config config.Config `json:"config"`
	// CA is the authority's certificate as PEM, or both during a Rotation. The cluster's
	// control-plane nodes are known by it, and its entries in Kubeconfigs by the ID in it.
	CA          []byte     `json:"ca,omitempty"`
	Kubeconfigs []string   `json:"kubeconfigs,omitempty"`
	Node        NodeRecord `json:"node"`
	Joined      *Joined    `json:"joined,omitempty"`
	// Origin is the first name of a cluster that was restored under another. Its
	// Node and its authority keep that one.
	Origin string `json:"origin,omitempty"`
	// Rotation is set while the node has not finished one.
	Rotation *rotation.Progress `json:"rotation,omitempty"`
}

// NodeRecord is what the node's data depends on.
type NodeRecord struct {
	MachineID string `json:"machineID"`
	// IDs decide who owns the files.
	IDs userns.IDs `json:"ids"`
	// Snapshotter decides how images are stored.
	Snapshotter string `json:"snapshotter"`
}

// Load reads the record. It returns nil for a cluster that does not exist.
func (c Cluster) Load() (*Record, error) {
	// Another command may create or delete the cluster meanwhile, so its record is
	// lost only if the cluster is there both before and after.
	existed := c.Exists()
	data, err := os.ReadFile(c.recordFile())
	if missing := errors.Is(err, fs.ErrNotExist); missing && (!existed || !c.Exists()) {
		return nil, nil
	} else if err != nil && !missing {
		return nil, fmt.Errorf("read the record of cluster %q: %w", c.Name, err)
	}
	var header struct {
		Format int `json:"format"`
	}
	if err == nil {
		err = json.Unmarshal(data, &header)
	}
	if err == nil && header.Format > Format {
		return nil, fmt.Errorf("cannot open %s: %w (format %d; this one reads up to %d); upgrade kelp", c.recordFile(), ErrNewer, header.Format, Format)
	}
	var r Record
	if err == nil {
		err = json.Unmarshal(data, &r)
	}
	if err == nil && (r.Format < 1 || !r.Addresses.Complete() || len(r.Node.IDs.UIDs) == 0 || len(r.Node.IDs.GIDs) == 0) {
		err = errors.New("fields are missing")
	}
	if err != nil {
		return nil, fmt.Errorf("%s %w (%w); restore it from a backup, or run kelp delete --name %s, which removes all its data", c.recordFile(), ErrDamaged, err, c.Name)
	}
	return &r, nil
}

// Save replaces the record.
func (c Cluster) Save(r *Record) error {
	if r.Format = 1; r.Joined != nil || r.Origin != "" {
		r.Format = 2
	}
	if r.Rotation != nil || !r.Role().IsWorker() && pki.IsRotated(r.CA) {
		r.Format = 3
	}
	data, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	if err := atomicfile.Write(c.recordFile(), append(data, '\n'), 0o600); err != nil {
		return fmt.Errorf("save %s: %w", c.recordFile(), err)
	}
	return nil
}

// NodeName is the name of the Node object, given the record, which may be nil.
func (c Cluster) NodeName(r *Record) string {
	if r != nil && r.Origin != "" {
		return r.Origin
	}
	return c.Name
}

// Server is the API's URL on the host.
func (r *Record) Server() string { return fmt.Sprintf("https://127.0.0.1:%d", r.APIPort) }
