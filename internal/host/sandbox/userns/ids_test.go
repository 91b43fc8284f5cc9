package userns

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

func each(m Map) []uint32 {
	var ids []uint32
	for _, r := range m {
		for i := range r.Count {
			ids = append(ids, r.Start+i)
		}
	}
	return ids
}

func TestWithoutAgreesWithSets(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	some := func() Map {
		var m Map
		for range random.IntN(5) {
			m = append(m, Range{random.Uint32N(50), 1 + random.Uint32N(15)})
		}
		return m
	}
	for range 2000 {
		a, b := some(), some()
		want := slices.DeleteFunc(each(a), func(id uint32) bool { return slices.Contains(each(b), id) })
		if got := each(a.Without(b)); !slices.Equal(got, want) {
			t.Fatalf("%v without %v: got %v, want %v", a, b, got, want)
		}
	}
}

func TestExtendKeepsEveryOwner(t *testing.T) {
	stored := Map{{1000, 1}, {200000, 65536}}
	got, err := stored.Extend(Map{{1000, 1}, {100000, 10}, {200000, 70000}})
	if want := (Map{{1000, 1}, {200000, 65536}, {100000, 10}, {265536, 4464}}); err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
	if _, err := stored.Extend(Map{{1000, 1}, {200000, 65535}}); err == nil || !strings.Contains(err.Error(), "265535:1") {
		t.Errorf("with an ID less: %v", err)
	}
	if _, err := stored.Extend(Map{{1001, 1}, {200000, 65536}}); err == nil {
		t.Error("another own ID was accepted")
	}
}

func TestIdentityHasALineForEachRange(t *testing.T) {
	next := 0
	lines := Map{{1000, 1}, {200000, 10}, {100000, 5}}.Identity()
	for _, line := range lines {
		if line.ContainerID != next || line.HostID != next {
			t.Errorf("line %+v, want it to start at %d", line, next)
		}
		next += line.Size
	}
	if len(lines) != 3 || next != 16 {
		t.Errorf("got %+v", lines)
	}
}
