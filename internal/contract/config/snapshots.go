package config

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/robfig/cron/v3"
)

// Snapshots configures the snapshots that a control-plane node saves by itself. On a
// running cluster, kelp up applies these settings without a restart.
type Snapshots struct {
	// Schedule says when to save a snapshot, in the host's time zone. Write it as a
	// CronJob's schedule, such as `0 3 * * *`, `@daily` or `@every 6h`. By default there
	// is no schedule.
	Schedule string `json:"schedule,omitempty"`
	// Keep is how many scheduled snapshots to keep, from 1 to 1000. The default is 5.
	Keep uint16 `json:"keep,omitempty"`
	// Folder is the host's folder for scheduled snapshots, and for the one before an
	// upgrade. The default is `snapshots/NAME` in the state folder, which `kelp delete`
	// leaves alone.
	Folder string `json:"folder,omitempty"`
	// SkipVolumes leaves the volumes' files out of scheduled snapshots, so that no
	// container is paused.
	SkipVolumes bool `json:"skipVolumes,omitempty"`
	// SkipImages leaves the loaded images and the registry out of scheduled snapshots.
	SkipImages bool `json:"skipImages,omitempty"`
}

const (
	defaultKeep, maxKeep = 5, 1000
	minInterval          = 5 * time.Second
)

// Kept is the number in force.
func (s Snapshots) Kept() int { return int(cmp.Or(s.Keep, defaultKeep)) }

// Times parses Schedule.
func (s Snapshots) Times() (cron.Schedule, error) {
	// The library panics on a zone with nothing after it.
	if strings.Contains(s.Schedule, "TZ=") {
		return nil, errors.New("it takes no time zone, since it follows the host's")
	}
	times, err := cron.ParseStandard(s.Schedule)
	if err != nil {
		return nil, err
	}
	if every, ok := times.(cron.ConstantDelaySchedule); ok && every.Delay < minInterval {
		return nil, fmt.Errorf("the shortest interval is %s", minInterval)
	} else if times.Next(time.Now()).IsZero() {
		return nil, errors.New("that day never comes")
	}
	return times, nil
}

func (s Snapshots) validate() error {
	var errs []error
	if s.Schedule != "" {
		if _, err := s.Times(); err != nil {
			errs = append(errs, fieldErrorf("snapshots.schedule", `%.100q is not a schedule such as "0 3 * * *", "@daily" or "@every 6h": %.200v`, s.Schedule, err))
		}
	}
	if s.Keep > maxKeep {
		errs = append(errs, fieldErrorf("snapshots.keep", "%d is not from 1 to %d", s.Keep, maxKeep))
	}
	return errors.Join(errs...)
}
