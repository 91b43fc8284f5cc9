package sysctl

import (
	"testing"

	"kelp/test/testns"
)

func TestMain(m *testing.M) {
	testns.Enter()
	m.Run()
}
