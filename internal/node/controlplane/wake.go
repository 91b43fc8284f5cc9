package controlplane

import (
	"net/http"
	"time"

	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/server"

	"kelp/internal/contract/plan"
	"kelp/internal/sys/idle"
)

// IdleOptions says what the control plane gives up while it is idle.
func IdleOptions(n *plan.Node) idle.WakeupOptions {
	if n.Shared() {
		// etcd's members expect a heartbeat every 100 ms.
		return idle.WakeupOptions{OneCore: true, TimerSlack: 20 * time.Millisecond}
	}
	return idle.WakeupOptions{OneCore: true, TimerSlack: idle.LongSlack}
}

// wakeOnWrites ends the idle state at a write, which the controllers will follow up.
// Leases are renewed all the time, and lead to nothing.
func wakeOnWrites(c *server.Config) {
	chain := c.BuildHandlerChainFunc
	c.BuildHandlerChainFunc = func(authorized http.Handler, c *server.Config) http.Handler {
		return chain(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if info, ok := request.RequestInfoFrom(r.Context()); ok && r.Method != http.MethodGet && info.Resource != "leases" {
				idle.Wake()
			}
			authorized.ServeHTTP(w, r)
		}), c)
	}
}
