package config

import (
	"cmp"
	"errors"
	"math"
)

const (
	// GVisorHandler names both gVisor's runtime handler and its RuntimeClass.
	GVisorHandler = "gvisor"
	// UserNamespaceAnnotation asks for a user namespace around a gVisor sandbox.
	UserNamespaceAnnotation = "dev.gvisor.spec.user-namespace"
)

// GVisor configures the pods of the RuntimeClass gvisor.
type GVisor struct {
	UserNamespaceAnnotation AnnotationPool `json:"userNamespaceAnnotation,omitzero"`
}

// AnnotationPool is the IDs for sandboxes that ask for a user namespace with the
// annotation dev.gvisor.spec.user-namespace. They are numbered as in the node.
type AnnotationPool struct {
	// Enabled lets the annotation count. Without it the pod runs with no user
	// namespace, and its client gets a warning.
	Enabled bool `json:"enabled,omitempty"`
	// UIDBase is where the user IDs of the first slot start; slot N starts N times
	// RangeSize later. By default, slots lie where your subordinate IDs have room.
	UIDBase uint32 `json:"uidBase,omitempty"`
	// GIDBase is the same for group IDs. Set both or neither.
	GIDBase uint32 `json:"gidBase,omitempty"`
	// RangeSize is the number of IDs in a slot, from 128 to 2³⁰; the default is
	// 65536.
	RangeSize uint32 `json:"rangeSize,omitempty"`
	// PoolSize is the most slots to use, up to 65536; the default is 1000.
	PoolSize uint32 `json:"poolSize,omitempty"`
}

const defaultPoolSize = 1000

// Size is RangeSize, or its default.
func (p AnnotationPool) Size() uint32 { return cmp.Or(p.RangeSize, DefaultIDsPerPod) }

// Slots is PoolSize, or its default.
func (p AnnotationPool) Slots() uint32 { return cmp.Or(p.PoolSize, defaultPoolSize) }

func (p AnnotationPool) validate() error {
	const path = "gvisor.userNamespaceAnnotation."
	var errs []error
	if p.Size() < minIDsPerPod || p.Size() > maxIDsPerPod {
		errs = append(errs, fieldErrorf(path+"rangeSize", "%d is not from %d to %d", p.RangeSize, minIDsPerPod, maxIDsPerPod))
	}
	if p.PoolSize > MaxIDBlocks {
		errs = append(errs, fieldErrorf(path+"poolSize", "%d is more than %d", p.PoolSize, MaxIDBlocks))
	}
	if p.UIDBase == 0 && p.GIDBase == 0 {
		return errors.Join(errs...)
	}
	for _, base := range []struct {
		field string
		id    uint32
	}{{"uidBase", p.UIDBase}, {"gidBase", p.GIDBase}} {
		switch {
		case base.id == 0:
			errs = append(errs, fieldErrorf(path+base.field, "is missing; set both uidBase and gidBase, or neither"))
		case base.id < p.Size():
			errs = append(errs, fieldErrorf(path+base.field, "%d lies in the node's own first block; use %d or more", base.id, p.Size()))
		case uint64(base.id)+uint64(p.Slots())*uint64(p.Size()) > math.MaxUint32:
			errs = append(errs, fieldErrorf(path+base.field, "%d slots of %d IDs from %d overflow the 32 bits of an ID; lower it, poolSize or rangeSize", p.Slots(), p.Size(), base.id))
		}
	}
	return errors.Join(errs...)
}
