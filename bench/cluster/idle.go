package main

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"time"

	"github.com/prometheus/procfs"

	"kelp/bench/harness"
)

var (
	idleMemory = figure{Name: "Anonymous memory at idle", Unit: "MB", Label: "Anonymous memory, idle"}
	idlePSS    = figure{Name: "The same with the programs' mapped pages (PSS)", Unit: "MB"}
	idleCPU    = figure{Name: "CPU at idle", Unit: "ms/s", Label: "CPU, idle"}
	idleDisk   = figure{Name: "The idle cluster's folder", Unit: "MB"}
)

const (
	// mostIdle is how many clusters of each stack may idle side by side.
	mostIdle = 3
	// idleReadings are averaged, since idle memory rises between collections and falls at each.
	idleReadings = 12
)

// measureIdle lets the clusters rest for half of the time, and watches the other half.
func (l *lab) measureIdle(ctx context.Context) error {
	const cluster = "idle"
	sites := slices.Concat(l.rounds[:min(len(l.rounds), mostIdle)]...)
	return l.onNewClusters(ctx, sites, cluster, func() error {
		if err := harness.Sleep(ctx, l.idle/2); err != nil {
			return err
		}
		readings := map[*site][]usage{}
		read := func(s *site) error {
			now, err := s.usage()
			readings[s] = append(readings[s], now)
			return err
		}
		began, machine := time.Now(), machineTime()
		if err := inTurn(sites, 0, read); err != nil {
			return err
		}
		for range idleReadings {
			if err := harness.Sleep(ctx, l.idle/2/idleReadings); err != nil {
				return err
			}
			if err := inTurn(sites, 0, read); err != nil {
				return err
			}
		}
		window, others := time.Since(began).Seconds(), machineTime()-machine
		for _, s := range sites {
			all := readings[s]
			var anonymous, pss float64
			for _, u := range all[1:] {
				anonymous, pss = anonymous+u.anonymousMB, pss+u.pssMB
			}
			used := (all[idleReadings].cpu - all[0].cpu).Seconds()
			others -= used
			l.report.add(idleMemory, s.name, anonymous/idleReadings)
			l.report.add(idlePSS, s.name, pss/idleReadings)
			l.report.add(idleCPU, s.name, 1000*used/window)
		}
		l.report.OtherLoad = new(max(others/window, 0))
		return inTurn(sites, 0, func(s *site) error {
			size, err := diskUsage(ctx, s.stack.folder(cluster))
			if err == nil {
				l.report.add(idleDisk, s.name, size)
			}
			return err
		})
	})
}

// diskUsage is the megabytes that a folder takes on disk.
func diskUsage(ctx context.Context, folder string) (float64, error) {
	out, err := exec.CommandContext(ctx, "du", "--summarize", "--block-size=1", folder).CombinedOutput()
	if err != nil {
		return 0, fmt.Errorf("%w: %s", err, out)
	}
	var bytes float64
	_, err = fmt.Sscan(string(out), &bytes)
	return bytes / 1e6, err
}

// machineTime is the seconds that the machine's cores have been busy, or 0 if unknown.
func machineTime() float64 {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return 0
	}
	stat, _ := proc.Stat()
	cpu := stat.CPUTotal
	return cpu.User + cpu.Nice + cpu.System + cpu.IRQ + cpu.SoftIRQ
}
