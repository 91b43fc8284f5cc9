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
	// Enabled is the operator's switch. Without it the annotation does nothing.
	Enabled bool `json:"enabled,omitempty"`
	// UIDBase and GIDBase are where the first slot starts. Without them, slots
	// lie where the user's subordinate IDs have room.
	UIDBase uint32 `json:"uidBase,omitempty"`
	GIDBase uint32 `json:"gidBase,omitempty"`
	// RangeSize is the number of IDs in a slot.
	RangeSize uint32 `json:"rangeSize,omitempty"`
	// PoolSize is the most slots to use.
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
