package health

import (
	"testing"

	"go.uber.org/goleak"

	"kelp/test/leaks"
)

func TestMain(m *testing.M) {
	// A Server listens for the life of its process. Its checks and connections must end.
	leaks.Main(m, goleak.IgnoreAnyFunction("kelp/internal/sys/unixsock.Serve"))
}
