package keeper

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"

	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/health"
	"kelp/internal/sys/supervise"
)

// partTime is how long a process may take to answer, which leaves it the time to
// name a check of its own that hangs.
const partTime = health.CheckTime + time.Second

// answering are the node's processes that have a health.Server.
var answering = []string{Init, nodefs.ControlPlane, nodefs.Containerd, nodefs.Node}

// checks are what the keeper looks at when it is asked for the health of a node
// that is up. The PIDs in s are the host's.
func (k *keeper) checks(s Status) (checks []health.Check) {
	for _, c := range s.Components {
		checks = append(checks, health.Check{Subject: processName(c.Name), Run: func(ctx context.Context) health.Report {
			return k.checkProcess(ctx, c)
		}})
	}
	return checks
}

func (k *keeper) checkFolder(unmended error) (r health.Report) {
	if unmended != nil {
		r = health.Problem("%s", strings.ReplaceAll(unmended.Error(), "\n", "; "))
	}
	r.Add(k.checkBlobs())
	r.Add(k.checkRotation())
	r.Add(k.checkMirrors())
	for _, err := range k.staleKubeconfigs() {
		r.Add(health.Warning("%v", err))
	}
	return r
}

func (k *keeper) checkProcess(ctx context.Context, c supervise.Status) health.Report {
	r := checkLife(c)
	if c.State != supervise.Running {
		return r
	}
	if suspended(c.PID) {
		r.Add(health.Problem("%v", errSuspended(c.Name, c.PID)))
	} else if c.Name == k.driver() {
		r.Add(k.checkDriver(ctx))
	} else if slices.Contains(answering, c.Name) {
		k.mu.Lock()
		sockets := k.box.Sockets
		k.mu.Unlock()
		answer, err := health.Ask(ctx, sockets, c.Name)
		if err != nil {
			answer = health.Problem("%s does not answer: %v", processName(c.Name), err)
		}
		r.Add(answer)
	}
	return r
}

// checkLife reports what a process's supervisor knows to be wrong with it.
func checkLife(c supervise.Status) health.Report {
	name := processName(c.Name)
	switch {
	case c.CrashLoop:
		return health.Problem("%s keeps ending, %d times so far; the last time: %s", name, c.Restarts, c.LastExit)
	case c.State == supervise.Running:
		return health.Report{}
	case c.State == supervise.Starting && c.Note != "":
		return health.Problem("%s is starting, and waits for %s", name, c.Note)
	case c.LastExit != "":
		return health.Problem("%s is being restarted; it ended with: %s", name, c.LastExit)
	}
	return health.Problem("%s is %s", name, c.State)
}

func processName(component string) string { return fmt.Sprintf("the %s process", component) }

func errSuspended(component string, pid int) error {
	return fmt.Errorf("%s does not answer: it was stopped by a signal; kill -CONT %d resumes it", processName(component), pid)
}

// suspended reports whether a process was stopped by a signal such as SIGSTOP.
func suspended(pid int) bool {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return false
	}
	stat, err := process.Stat()
	return err == nil && stat.State == "T"
}
