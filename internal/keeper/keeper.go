// Package keeper is the process that a running node hangs from. It holds the
// node's lock, answers the control socket, supervises the network agent and the
// sandbox, and renews certificates. It is the root of the outer user namespace
// but stays in the host's other namespaces. The sandbox dies with it.
package keeper

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"kelp/internal/image/registry"
	"kelp/internal/logfile"
	"kelp/internal/net/uplink"
	"kelp/internal/sandbox"
	"kelp/internal/supervise"
)

// stopTime bounds a clean stop of the node.
const stopTime = time.Minute

// The reasons for which a keeper is asked to end.
var (
	errStop = errors.New("asked to stop")
	errKill = errors.New("asked to stop at once")
)

type keeper struct {
	launch Launch
	log    *log.Logger
	end    context.CancelCauseFunc

	// mu guards the fields below, and launch.Record.
	mu      sync.Mutex
	box     *sandbox.Sandbox
	link    *uplink.Link
	outside []supervise.Status
	inside  []supervise.Status
	// wasUp is set once every component has been ready.
	wasUp, stopping bool
	// changed is closed and replaced whenever the status changes.
	changed chan struct{}

	admin admin
}

// Main is the keeper's life, in a process made by Start.
func Main(ctx context.Context) error {
	for fd := fdLock; fd <= fdOutside; fd++ {
		syscall.CloseOnExec(fd)
	}
	syscall.Umask(0o022)
	k := &keeper{changed: make(chan struct{})}
	input := json.NewDecoder(os.Stdin)
	if err := input.Decode(&k.launch); err != nil {
		return fmt.Errorf("this command is started by kelp up: %w", err)
	}
	k.log = log.New(k.logWriter(Keeper), "", log.LstdFlags|log.Lmicroseconds)
	ctx, k.end = context.WithCancelCause(ctx)
	go func() {
		var detach bool
		if input.Decode(&detach) != nil {
			k.end(errKill) // kelp up died or gave up before it let go.
		}
	}()

	k.log.Printf("starting cluster %s", k.launch.Cluster.Name)
	err := failure(ctx, k.run(ctx))
	if k.launch.Cgroup != "" {
		if err := k.launch.Cgroup.Release(); err != nil {
			k.log.Printf("remove the node's cgroups: %v", err)
		}
	}
	if err != nil {
		k.log.Printf("failed: %v", err)
		// Nobody may be listening any more.
		_, _ = io.WriteString(os.NewFile(fdResult, "result"), err.Error())
	} else {
		k.log.Print("stopped")
	}
	return err
}

func (k *keeper) run(ctx context.Context) error {
	if err := k.serveControl(); err != nil {
		return err
	}
	node := k.launch.Cluster.Node()
	// The keys are made while the namespaces are.
	credentials := make(chan error, 1)
	go func() { credentials <- k.renew(ctx, startPatience) }()

	box, err := sandbox.Start(sandbox.Spec{
		Stage: node.Stage(), Payload: k.launch.Payload, Data: node.Data(),
		Mounts: k.launch.Plan.Mounts(), Hide: k.hidden(), IDs: k.launch.Record.Node.IDs,
		Cgroup:   k.launch.Cgroup,
		Log:      k.logWriter(Init),
		OnStatus: func(s []supervise.Status) { k.update(func() { k.inside = s }) },
	})
	if err != nil {
		return err
	}
	k.update(func() { k.box = box })
	// The network outlives the node, so that pods can say goodbye.
	network, stopNetwork := context.WithCancel(context.WithoutCancel(ctx))
	var parts sync.WaitGroup
	defer parts.Wait()
	defer stopNetwork()
	defer k.stopNode(ctx, box)

	outside := os.NewFile(fdOutside, "outside")
	link, err := uplink.Connect(ctx, uplink.Options{NodePID: box.PID(), Plan: &k.launch.Plan, APIPort: k.launch.Record.APIPort, Mesh: k.launch.Mesh, Sockets: box.Sockets, Outside: outside})
	outside.Close()
	if err != nil {
		return explain(box, fmt.Errorf("connect the node's network: %w", err))
	}
	k.update(func() { k.link = link })
	parts.Go(func() {
		defer link.Close()
		k.end(k.superviseNetwork(network, link))
	})
	parts.Go(func() { k.end(registry.Serve(network, box.Sockets, k.launch.Files)) })
	if err := <-credentials; err != nil {
		return err
	}
	boot := sandbox.Boot{Plan: k.launch.Plan, Files: k.launch.Files}
	boot.Plan.MTU = link.MTU()
	if err := box.Boot(boot); err != nil {
		return explain(box, fmt.Errorf("start the node: %w", err))
	}
	go k.keepRenewing(ctx)

	select {
	case <-box.Done():
		return box.Err()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// failure is what went wrong in a run that ended with err. A stop is no failure,
// whichever step of the start it cut short.
func failure(ctx context.Context, err error) error {
	if ctx.Err() == nil {
		return err
	} else if errors.Is(err, context.Canceled) {
		err = context.Cause(ctx)
	}
	if errors.Is(err, errStop) || errors.Is(err, errKill) || errors.Is(err, context.Canceled) {
		return nil
	}
	return err
}

// hidden are the folders through which the node could act as the user even in
// a read-only mount: kelp's own, and that of the session's sockets.
func (k *keeper) hidden() []string {
	folders := []string{string(k.launch.Cluster.Home), fmt.Sprintf("/run/user/%d", k.launch.Record.Node.IDs.UIDs[0].Start)}
	if dir := os.Getenv("XDG_RUNTIME_DIR"); filepath.IsAbs(dir) {
		folders = append(folders, dir)
	}
	return folders
}

// explain prefers the node's own last words to an error that its end caused.
func explain(box *sandbox.Sandbox, err error) error {
	select {
	case <-box.Done():
		if box.Err() != nil {
			return box.Err()
		}
	case <-time.After(200 * time.Millisecond):
	}
	return err
}

func (k *keeper) superviseNetwork(ctx context.Context, link *uplink.Link) error {
	group := supervise.Group{OnChange: func(s []supervise.Status) { k.update(func() { k.outside = s }) }}
	// One writer, since two would rotate the file from under each other.
	output := k.logWriter(Agent)
	for _, p := range link.Processes() {
		group.Processes = append(group.Processes, supervise.Process{
			Name: p.Name, Command: p.Command, Notifies: p.Name == Agent, Log: output,
		})
	}
	return group.Run(ctx)
}

func (k *keeper) stopNode(ctx context.Context, box *sandbox.Sandbox) {
	k.update(func() { k.stopping = true })
	patience := stopTime
	if errors.Is(context.Cause(ctx), errKill) {
		patience = 0
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
	defer cancel()
	box.Stop(ctx)
}

func (k *keeper) logWriter(name string) *logfile.Writer {
	return logfile.NewWriter(k.launch.Cluster.Node().Logs(), name)
}
