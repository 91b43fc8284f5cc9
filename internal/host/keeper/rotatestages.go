package keeper

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/rotation"
	"kelp/internal/contract/shell"
	"kelp/internal/sys/supervise"
	"kelp/internal/sys/untrusted"
)

// advance does all the work of a stage. Each part of it may be repeated.
func (k *keeper) advance(ctx context.Context, data *os.Root, o Order) (notes []string, err error) {
	isWorker := k.launch.Plan.Role.IsWorker()
	if o.Stage == rotation.Done {
		return k.endRotation(ctx, data)
	}
	progress := rotation.Progress{From: o.From, To: o.To, Stage: o.Stage, Finished: o.Stage - 1}
	if err := k.enterStage(data, progress, o.Keys); err != nil {
		return nil, err
	}
	if err := k.renew(ctx, checkPatience); err != nil {
		return nil, err
	}
	if isWorker && o.Stage >= rotation.Sign {
		if lacking, _ := pki.Wanted(data, &k.launch.Plan, time.Now()); len(lacking) > 0 {
			return nil, errors.New("it got no new certificates; it must reach a control-plane node's advertised TCP port")
		}
	}
	// The components read most keys and authorities only at their start.
	switch {
	case o.Stage == rotation.Refresh:
		notes, err = k.refresh(ctx)
	case isWorker:
		err = k.restart(ctx, nodefs.Node)
	default:
		err = k.restart(ctx, nodefs.ControlPlane, nodefs.Node)
	}
	if err != nil {
		return notes, err
	}
	progress.Finished = o.Stage
	return notes, k.recordRotation(&progress, nil)
}

// enterStage stores the stage, from which renew derives the node's files.
func (k *keeper) enterStage(data *os.Root, p rotation.Progress, keys pki.Files) error {
	k.admin.Lock()
	defer k.admin.Unlock()
	if k.launch.Plan.Role.IsWorker() {
		k.mu.Lock()
		known := slices.Concat(k.launch.Record.CA, keys[nodefs.CACert])
		k.mu.Unlock()
		authorities, err := pki.WorkerAuthorities(known, p)
		if err != nil {
			return err
		}
		return k.recordRotation(&p, authorities)
	}
	stored, err := pki.ReadRotation(data)
	if err == nil && stored == nil && p.Stage == rotation.Trust {
		stored, err = pki.NewRotation(data, keys)
	} else if err == nil && stored == nil {
		err = k.errRotationLost()
	}
	if err != nil {
		return err
	}
	if stored.Stage = p.Stage; stored.Progress() != p {
		return errors.New("its keys are not those of this rotation")
	}
	return stored.Save(data)
}

func (k *keeper) errRotationLost() error {
	return fmt.Errorf("%s is missing, and holds the keys of an unfinished rotation; copy it from another control-plane node, or restore a snapshot", k.launch.Plan.Folder.OnHost(nodefs.Rotation))
}

// followRotation brings the node's keys to the stage that is stored. It needs the admin's lock.
func (k *keeper) followRotation(data *os.Root) error {
	k.mu.Lock()
	recorded, authorities := k.launch.Record.Rotation, k.launch.Record.CA
	k.mu.Unlock()
	if k.launch.Plan.Role.IsWorker() {
		return pki.Trust(data, authorities)
	}
	stored, err := pki.ReadRotation(data)
	switch {
	case err != nil || stored == nil && recorded == nil:
		return err
	case stored == nil && recorded.Finished == rotation.Drop:
		return k.recordRotation(nil, nil)
	case stored == nil:
		return k.errRotationLost()
	}
	// The record comes first, since its format keeps an older kelp from these keys.
	if p := stored.Progress(); recorded == nil || recorded.To != p.To || recorded.Stage != p.Stage {
		if err := k.recordRotation(&p, stored.Authorities()); err != nil {
			return err
		}
	}
	return stored.Apply(data)
}

// recordRotation saves p, and the authorities unless they are nil.
func (k *keeper) recordRotation(p *rotation.Progress, authorities []byte) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	record := k.launch.Record
	if record.Rotation = nil; p != nil {
		record.Rotation = new(*p)
	}
	if authorities != nil {
		record.CA = authorities
	}
	if err := k.launch.Cluster.Save(&record); err != nil {
		return err
	}
	k.launch.Record.Rotation, k.launch.Record.CA = record.Rotation, record.CA
	return nil
}

func (k *keeper) refresh(ctx context.Context) (notes []string, err error) {
	if !k.launch.Plan.Role.IsWorker() {
		if notes, err = k.rotateInNode(ctx, rotation.RewriteSecrets); err != nil {
			return nil, fmt.Errorf("rewrite the Secrets: %w", err)
		}
	}
	// The kubelet keeps a token for most of its life, unless it is restarted.
	since := time.Now().Format(time.RFC3339Nano)
	if err := k.restart(ctx, nodefs.Node); err != nil {
		return notes, err
	}
	more, err := k.rotateInNode(ctx, rotation.RestartPods, since)
	if err != nil {
		err = fmt.Errorf("restart the pods: %w", err)
	}
	return append(notes, more...), err
}

func (k *keeper) endRotation(ctx context.Context, data *os.Root) (notes []string, err error) {
	if k.launch.Plan.Role.IsWorker() {
		return nil, k.recordRotation(nil, nil)
	}
	if notes, err = k.rotateInNode(ctx, rotation.Revoke); err != nil {
		return nil, err
	}
	k.admin.Lock()
	defer k.admin.Unlock()
	for _, err := range k.staleKubeconfigs() {
		notes = append(notes, err.Error())
	}
	if err := pki.EndRotation(data); err != nil {
		return notes, err
	}
	return notes, k.recordRotation(nil, nil)
}

// restart returns once new processes of these components are ready. Pods go on running.
func (k *keeper) restart(ctx context.Context, components ...string) error {
	box, err := k.booted()
	if err != nil {
		return err
	}
	before, _ := k.snapshot()
	if err := box.Restart(components); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, restartTime, fmt.Errorf("%s has passed", restartTime))
	defer cancel()
	for {
		now, changed := k.snapshot()
		i := slices.IndexFunc(now.Components, func(c supervise.Status) bool {
			isOld := slices.ContainsFunc(before.Components, func(b supervise.Status) bool { return b.Name == c.Name && b.PID == c.PID })
			return slices.Contains(components, c.Name) && (isOld || c.State != supervise.Running)
		})
		if i < 0 {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			causes := append([]string{context.Cause(ctx).Error()}, checkLife(now.Components[i]).Problems...)
			return fmt.Errorf("%s is not back: %s", processName(now.Components[i].Name), strings.Join(causes, ", and "))
		}
	}
}

// rotateInNode runs rotation.Command, and returns its notes.
func (k *keeper) rotateInNode(ctx context.Context, args ...string) ([]string, error) {
	conn, err := k.dialShell(ctx)
	if err != nil {
		return nil, err
	}
	var stdout, stderr tail
	code, err := shell.Run(ctx, conn, shell.Request{Args: append([]string{"kelp-kube", rotation.Command}, args...)}, shell.Streams{Stdout: &stdout, Stderr: &stderr})
	if err != nil {
		return nil, err
	} else if _, fatal, ok := strings.Cut(string(stderr), supervise.FatalPrefix); ok {
		return nil, errors.New(untrusted.Text(strings.TrimSpace(fatal)))
	} else if code != 0 {
		return nil, fmt.Errorf("the node's command ended with status %d", code)
	}
	notes, err := rotation.NotesFormat.Read(bytes.NewReader(stdout))
	for i := range notes {
		notes[i] = untrusted.Text(notes[i])
	}
	return notes, err
}

// tail keeps the end of what is written to it.
type tail []byte

func (t *tail) Write(p []byte) (int, error) {
	all := append(*t, p...)
	*t = all[max(len(all)-rotation.NotesFormat.MaxBytes, 0):]
	return len(p), nil
}
