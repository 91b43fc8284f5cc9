package monitor

import (
	"testing"

	"kelp/test/leaks"
)

func TestMain(m *testing.M) { leaks.Main(m) }
