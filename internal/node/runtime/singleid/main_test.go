package singleid

import (
	"testing"

	"kelp/test/leaks"
	"kelp/test/testns"
)

func TestMain(m *testing.M) {
	testns.Enter()
	leaks.Main(m)
}
