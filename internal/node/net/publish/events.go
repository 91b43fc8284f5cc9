package publish

import (
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/record"

	"kelp/internal/contract/ports"
)

// repeatPeriod keeps a lasting problem's event from expiring.
const repeatPeriod = 10 * time.Minute

// announcer tells objects what became of their ports.
type announcer struct {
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
			kind, reason, message := corev1.EventTypeWarning, string(r.Reason), r.Message()
			if r.Problem == "" {
				kind, reason, message = corev1.EventTypeNormal, "Published", published(r)
			}
			if r.Problem == "" && c.detour {
				kind, reason = corev1.EventTypeWarning, "ClientAddressLost"
				message += ", but the pods do not see their clients' addresses, since none of them runs on the cluster's first node; run one there"
			}
			if message != last.message || kind == corev1.EventTypeWarning && now.Sub(last.at) >= repeatPeriod {
				a.recorder.Event(&c.object, kind, reason, message)
				last = announcement{message, now}
			}
		}
		said[c.ID] = last
	}
	a.said = said
}

func published(r ports.Result) string {
	var where []string
	for _, address := range r.Addresses {
		where = append(where, address.String())
	}
	return fmt.Sprintf("%s port %d is open on the host at %s", r.Protocol, r.Port, strings.Join(where, " and "))
}
