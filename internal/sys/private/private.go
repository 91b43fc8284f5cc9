// Package private reaches the unexported fields of another module's structs. It panics if
// that module has renamed a field or changed its type, so no node starts with such a version.
package private

import (
	"fmt"
	"reflect"
)

// Value returns a field of the struct to which object points, in a form that can be set.
func Value(object any, name string) reflect.Value {
	f := reflect.ValueOf(object).Elem().FieldByName(name)
	if !f.IsValid() {
		panic(fmt.Sprintf("%T has no field %s", object, name))
	}
	return reflect.NewAt(f.Type(), f.Addr().UnsafePointer()).Elem()
}

// Field is Value for a field whose type can be named.
func Field[T any](object any, name string) *T { return Value(object, name).Addr().Interface().(*T) }
