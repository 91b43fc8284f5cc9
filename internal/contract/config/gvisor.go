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

// CheckAnnotation refuses a gVisor pod, without hostUsers: false, whose annotations
// ask for a user namespace that it would not get.
func (g GVisor) CheckAnnotation(annotations map[string]string) error {
	if annotations[UserNamespaceAnnotation] != "true" || g.UserNamespaceAnnotation.Enabled {
		return nil
	}
	return errors.New("the annotation " + UserNamespaceAnnotation + " asks for a user namespace, and gvisor.userNamespaceAnnotation.enabled " +
		"is not set in kelp's config; set it, or use hostUsers: false, which needs no setting")
}

// AnnotationPool is the pool of IDs for gVisor pods that ask for a user namespace
// with the annotation dev.gvisor.spec.user-namespace. Each such pod takes one slot
// of the pool. IDs are numbered as in the node.
type AnnotationPool struct {
	// Enabled turns the annotation on. Without it, kelp refuses a pod that has the
	// annotation, unless the pod also has `hostUsers: false`.
	Enabled bool `json:"enabled,omitempty"`
	// UIDBase is the first user ID of slot 0, and slot N starts N times RangeSize
	// later. By default, kelp puts the slots where your subordinate IDs have room.
	UIDBase uint32 `json:"uidBase,omitempty"`
	// GIDBase is the first group ID of slot 0. Set both bases or neither.
	GIDBase uint32 `json:"gidBase,omitempty"`
	// RangeSize is the number of IDs in a slot, from 128 to 2³⁰. The default is 65536,
	// or 2048 if you have too few subordinate IDs for that.
	RangeSize uint32 `json:"rangeSize,omitempty"`
	// PoolSize is the maximum number of slots, up to 65536. The default is 1000.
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
