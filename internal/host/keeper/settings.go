package keeper

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/host/images"
	"kelp/internal/host/net/resolvconf"
	"kelp/internal/sys/unixsock"
	"kelp/internal/sys/untrusted"
)

// ackTime is how long a part has to acknowledge a change.
const ackTime = 10 * time.Second

// followers are the node's processes that act on the settings. Init is first,
// since a process that restarts reads the file that it keeps.
var followers = []string{Init, nodefs.Containerd}

// Settings are plan.Settings as the host knows them, with their sources.
type Settings struct {
	// Revision is the keeper's to set.
	Revision int             `json:"revision"`
	Config   config.Config   `json:"config"`
	Images   images.Gathered `json:"images"`
	// Search is the keeper's to set too.
	Search []string `json:"search,omitempty"`
}

func (s Settings) forParts() plan.Settings {
	return plan.Settings{Revision: s.Revision, Config: s.Config.Live(), Registries: s.Images.Settings, Search: s.Search}
}

// Changed names the settings that differ in next, of those that a running node can change.
func (s Settings) Changed(next Settings) []string { return s.forParts().Changed(next.forParts()) }

// A part acts on the settings.
type part struct {
	name   string
	change func(context.Context, plan.Change) (plan.Ack, error)
}

// parts lists them in the order in which they get a change. The agent is last,
// since the connections that it ends cannot be brought back. The node must be up.
func (k *keeper) parts() (parts []part) {
	k.mu.Lock()
	sockets, relay, link := k.box.Sockets, k.relay, k.link
	k.mu.Unlock()
	for _, name := range followers {
		parts = append(parts, part{processName(name), func(ctx context.Context, c plan.Change) (plan.Ack, error) {
			conn, err := unixsock.Dial(ctx, sockets, nodefs.SettingsSocketName(name))
			if err != nil {
				return plan.Ack{}, err
			}
			return plan.ChangeCall.Do(ctx, conn, c)
		}})
	}
	return append(parts, part{"the relay for pulls", func(_ context.Context, c plan.Change) (plan.Ack, error) {
		return (&plan.Follower{Handle: relay.Change}).Take(c), nil
	}}, part{"the registry", func(_ context.Context, c plan.Change) (plan.Ack, error) {
		return (&plan.Follower{Handle: k.changeRegistry}).Take(c), nil
	}}, part{processName(Agent), link.Change})
}

// send trusts nothing in the answer, which may be the node's.
func (p part) send(c plan.Change) error {
	ctx, cancel := context.WithTimeoutCause(context.Background(), ackTime, fmt.Errorf("it gave no answer within %s", ackTime))
	defer cancel()
	ack, err := p.change(ctx, c)
	if err == nil && ack.Revision != c.Settings.Revision {
		err = fmt.Errorf("it answered for revision %d, and not %d", ack.Revision, c.Settings.Revision)
	}
	if err != nil {
		return fmt.Errorf("%s does not acknowledge the settings: %.200s", p.name, untrusted.Text(err.Error()))
	} else if ack.Failure != "" {
		return fmt.Errorf("%.2000s", untrusted.Text(ack.Failure))
	}
	return nil
}

// roll takes the parts from the settings old to next, which has the revision
// after old's, and then calls save. If that or an Apply fails, it takes them back.
// It returns the settings that are in force.
func roll(parts []part, step plan.Step, old, next Settings, save func(Settings) error) (Settings, error) {
	var errs []error
	asked := 0
	// A Revert goes on past a failure.
	for ; asked < len(parts) && (step == plan.Revert || errors.Join(errs...) == nil); asked++ {
		errs = append(errs, parts[asked].send(plan.Change{Step: step, Settings: next.forParts()}))
	}
	switch err := errors.Join(errs...); {
	case step == plan.Check:
		return old, err
	case step == plan.Revert:
		return next, errors.Join(err, save(next))
	case err == nil:
		if err = save(next); err == nil {
			return next, nil
		}
		errs = []error{err}
	}
	old.Revision = next.Revision + 1
	for _, p := range parts[:asked] {
		if err := p.send(plan.Change{Step: plan.Revert, Settings: old.forParts()}); err != nil {
			errs = append(errs, fmt.Errorf("on the way back to the old settings, %w", err))
		}
	}
	return old, errors.Join(errs...)
}

// changeSettings is the one way in which a running node's settings change. The
// caller holds k.editor.
func (k *keeper) changeSettings(step plan.Step, next Settings) error {
	k.mu.Lock()
	old := k.settings
	k.mu.Unlock()
	next.Revision, next.Config, next.Search = old.Revision, next.Config.Live(), searchDomains()
	changed := old.Changed(next)
	var err error
	if len(changed) > 0 {
		next.Revision++
		next, err = roll(k.parts(), step, old, next, k.recordSettings)
	}
	if err != nil {
		k.log.Printf("cannot %s the settings (%s): %v", step, strings.Join(changed, ", "), err)
	} else if step != plan.Check && len(changed) > 0 {
		k.log.Printf("revision %d of the settings is in force: %s", next.Revision, strings.Join(changed, ", "))
	}
	if step != plan.Check {
		k.update(func() { k.settings = next })
	}
	return err
}

func searchDomains() []string { return resolvconf.Read(resolvconf.Path).Search }

// followHost passes on the host's search domains, if they have changed. While a
// command edits the settings, that command's change does so.
func (k *keeper) followHost() {
	select {
	case k.editor <- struct{}{}:
		defer func() { <-k.editor }()
	default:
		return
	}
	k.mu.Lock()
	now, running := k.settings, k.wasUp && !k.stopping
	k.mu.Unlock()
	if running && !slices.Equal(now.Search, searchDomains()) {
		_ = k.changeSettings(plan.Apply, now) // It has logged a failure, and the next call tries again.
	}
}

// recordSettings lets the next start keep them.
func (k *keeper) recordSettings(s Settings) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	record := k.launch.Record
	if record.Config = record.Config.WithLive(s.Config); len(config.Changed(k.launch.Record.Config, record.Config)) == 0 {
		return nil
	}
	if err := k.launch.Cluster.Save(&record); err != nil {
		return err
	}
	k.launch.Record.Config = record.Config
	return nil
}

// settingsNotes say what the settings in force cost. The caller holds k.mu.
func (k *keeper) settingsNotes() []string {
	notes := slices.Clip(k.settings.Images.Notes)
	if m, a := k.launch.Plan.Mixed, k.settings.Config.Network.PublishAddress; m != nil && a != m.Address && !a.IsUnspecified() {
		notes = append(notes, fmt.Sprintf("the cluster expects NodePorts, host ports and hostNetwork pods at the node's address, where they are closed; --publish-address %s opens them", m.Address))
	}
	return notes
}
