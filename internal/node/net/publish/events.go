package publish

import (
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/record"

	"kelp/internal/contract/plan"
	"kelp/internal/contract/ports"
)

// repeatPeriod keeps a lasting problem's event from expiring.
const repeatPeriod = 10 * time.Minute

// announcer tells objects what became of their ports.
type announcer struct {
	node     *plan.Node
	recorder record.EventRecorder
	// said is the last event for each listener.
	said map[string]announcement
}

type announcement struct {
	message string
	at      time.Time
}

func (a *announcer) announce(wanted []claim, results map[string]ports.Result, now time.Time) {
	said := map[string]announcement{}
	for _, c := range wanted {
		last := a.said[c.ID]
		if r, ok := results[c.ID]; ok {
			kind, reason, message := a.describe(c, r)
			if message != last.message || kind == corev1.EventTypeWarning && now.Sub(last.at) >= repeatPeriod {
				a.recorder.Event(&c.object, kind, reason, message)
				last = announcement{message, now}
			}
		}
		said[c.ID] = last
	}
	a.said = said
}

func (a *announcer) describe(c claim, r ports.Result) (kind, reason, message string) {
	host := "the host"
	if a.node.Shared() {
		host += " of the node " + a.node.Name
	}
	switch {
	case r.Problem != "" && a.node.Shared():
		return corev1.EventTypeWarning, string(r.Reason), "on " + host + ": " + r.Message()
	case r.Problem != "":
		return corev1.EventTypeWarning, string(r.Reason), r.Message()
	}
	var where []string
	for _, address := range r.Addresses {
		where = append(where, address.String())
	}
	message = fmt.Sprintf("%s port %d is open on %s at %s", r.Protocol, r.Port, host, strings.Join(where, " and "))
	if r.Moved != "" {
		message += ", since " + r.Moved
	}
	// A node port's detour is that of the LoadBalancer's port, which tells of it.
	if c.detour && c.balancer {
		return corev1.EventTypeWarning, "ClientAddressLost",
			fmt.Sprintf("%s; the pods do not see the addresses of clients there until one of them runs on the node %s; use %s", message, a.node.Name, r.URL)
	}
	return corev1.EventTypeNormal, "Published", message + "; use " + r.URL
}
