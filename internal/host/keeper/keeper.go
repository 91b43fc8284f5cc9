// Package keeper is the process that a running node hangs from. It holds the
// node's lock, answers the control socket, supervises the network agent and the
// sandbox, renews certificates, and passes on changes of the settings.
// It is the root of the outer user namespace but stays in the host's other
// namespaces. The sandbox dies with it.
package keeper

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"kelp/internal/contract/plan"
	"kelp/internal/host/images"
	"kelp/internal/host/imagestore"
	"kelp/internal/host/net/transit"
	"kelp/internal/host/net/uplink"
	"kelp/internal/host/sandbox"
	"kelp/internal/sys/idle"
	"kelp/internal/sys/logfile"
	"kelp/internal/sys/supervise"
)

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
	mu       sync.Mutex
	box      *sandbox.Sandbox
	link     *uplink.Link
	relay    *images.Relay
	settings Settings
	outside  []supervise.Status
	inside   []supervise.Status
	// wasUp is set once every component has been ready.
	wasUp, stopping bool
	// changed is closed and replaced whenever the status changes.
	changed chan struct{}

	// editor holds a value while a command has a SettingsEditor.
	editor chan struct{}
	// rotating is held while the node carries out an Order.
	rotating sync.Mutex

	stop     stopper
	admin    admin
	folder   folder
	blobs    imagestore.NodeServer
	registry registry
}

// Main is the keeper's life, in a process made by Start.
func Main(ctx context.Context) error {
	for fd := fdLock; fd <= fdRegistryOwners; fd++ {
		syscall.CloseOnExec(fd)
	}
	syscall.Umask(0o022)
	launch, err := launchFormat.Read(os.Stdin)
	if err != nil {
		return fmt.Errorf("this command is started by kelp up: %w", err)
	}
	k := &keeper{launch: launch, changed: make(chan struct{}), editor: make(chan struct{}, 1)}
	k.settings = Settings{Revision: 1, Config: launch.Plan.Config.Live(), Images: launch.Images, Search: searchDomains()}
	k.blobs.Holder = launch.Cluster.Blobs()
	k.log = log.New(k.logWriter(Keeper), "", log.LstdFlags|log.Lmicroseconds)
	ctx = k.begin(ctx)
	go func() {
		if _, err := detachFormat.Read(os.Stdin); err != nil {
			k.end(errKill) // kelp up died or gave up before it let go.
		}
	}()

	idle.ReleaseAfterStart()
	k.log.Printf("starting cluster %s", k.launch.Cluster.Name)
	err = failure(ctx, k.run(ctx))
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
	defer k.releaseFolder()
	if err := k.holdFolder(); err != nil {
		return err
	}
	// A stop may take long, and needs the socket and the programs too.
	go k.keepMending(context.WithoutCancel(ctx))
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

	settings := k.settings.forParts() // None can change before the node is up.
	outside := os.NewFile(fdOutside, "outside")
	options := uplink.Options{NodePID: box.PID(), Plan: &k.launch.Plan, Settings: settings, Folder: k.launch.Cluster, APIPort: k.launch.Record.APIPort, Mesh: k.launch.Mesh, Sockets: box.Sockets, Outside: outside}
	if k.launch.AdmitRoot {
		options.Owners, options.Admitted = os.NewFile(fdOwners, "owners"), k.ownerAndRoot()
	}
	link, err := uplink.Connect(ctx, options)
	outside.Close()
	if err != nil {
		return explain(box, fmt.Errorf("connect the node's network: %w", err))
	}
	relay, err := images.NewRelay(settings.Registries, link.ClosedOnHost)
	if err != nil {
		link.Close()
		return err
	}
	k.update(func() { k.link, k.relay = link, relay })
	parts.Go(func() {
		defer link.Close()
		k.end(k.superviseNetwork(network, link))
	})
	parts.Go(func() { k.end(relay.Serve(network, box.Sockets)) })
	serveBlobs, err := k.serveBlobs(network, box.Sockets)
	if err != nil {
		return err
	}
	parts.Go(func() { k.end(serveBlobs()) })
	if err := k.changeRegistry(plan.Change{Step: plan.Apply, Settings: settings}); err != nil {
		return err
	}
	if err := k.takeOrders(network, box.PID()); err != nil {
		return explain(box, err)
	}
	if err := <-credentials; err != nil {
		return err
	}
	boot := plan.Boot{Plan: k.launch.Plan, Settings: settings, Files: k.launch.Files}
	boot.Plan.MTU, boot.Plan.Config = transit.MaxMTU, boot.Plan.Config.Fixed()
	boot.Plan.Config.Network.DirectSockets = link.HasDirectSockets()
	if err := box.Boot(boot); err != nil {
		return explain(box, fmt.Errorf("start the node: %w", err))
	}
	go k.keepRenewing(ctx)
	if !k.launch.Plan.Role.IsWorker() {
		go k.keepSchedule(ctx)
	}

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
			Name: p.Name, Command: p.Command, Notifies: p.Await == nil, Await: p.Await, Log: output,
		})
	}
	return group.Run(ctx)
}

func (k *keeper) logWriter(name string) *logfile.Writer {
	return logfile.NewWriter(k.launch.Cluster.Node().Logs(), name)
}
