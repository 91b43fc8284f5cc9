package cluster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"kelp/internal/contract/config"
	"kelp/internal/contract/plan"
	"kelp/internal/host/asroot"
	"kelp/internal/host/hostfiles"
	"kelp/internal/host/images"
	"kelp/internal/host/keeper"
	"kelp/internal/host/payload"
	"kelp/internal/host/probe"
	"kelp/internal/host/sandbox"
	"kelp/internal/host/state"
	"kelp/internal/sys/version"
)

// A start is one node on its way up. startNode lists its steps, each of which
// fills in what the later ones need.
type start struct {
	cluster  state.Cluster
	lock     *state.Lock
	options  UpOptions
	progress Progress

	// old is the record of the last start, and nil for a new node.
	old    *state.Record
	config config.Config
	// membership is nil where no node can join, and in a cluster that is not kelp's.
	membership *membership

	host       probe.Capabilities
	hostRanges []netip.Prefix
	record     state.Record
	around     surroundings
	// files and notes gather what the node gets, and what this host costs.
	files  plan.Files
	notes  []string
	images images.Gathered

	programs *payload.Unpacked
	keeper   *keeper.Child
	status   keeper.Status
}

// mergeSettings lays this command's settings over those of the last start.
func (s *start) mergeSettings(context.Context) (err error) {
	if s.old, err = loadToStart(s.cluster, s.options); err != nil {
		return err
	}
	var earlier config.Config
	if s.old != nil {
		earlier = s.old.Config
	}
	if s.config, err = s.options.Settings.apply(s.cluster, earlier); err != nil {
		return err
	}
	// A sibling has the first node's mounts, and that node has said so.
	if !s.old.Role().IsSibling() {
		s.options.Settings.noteDroppedMounts(earlier, s.config, s.progress)
	}
	if err := s.options.checkRole(s.old, s.config); err != nil {
		return err
	}
	if s.config.Nodes.Count > 1 && s.options.joins(s.old) {
		return errors.New("nodes: only a cluster's first host takes this setting; here, run kelp join once for each node, each with its own --name")
	}
	return checkSiblingNames(s.cluster, s.config.Nodes.Count)
}

// findMembers finds the other nodes, and the address and key by which they know this one.
func (s *start) findMembers(ctx context.Context) (err error) {
	if !s.isMixed() {
		s.membership, err = findMembership(ctx, s.cluster, s.old, s.options, s.config, s.progress)
	}
	return err
}

func (s *start) isMixed() bool { return s.options.Bootstrap != nil || s.old.Role().IsMixed() }

// checkHost probes the host, and decides how the node can run there.
func (s *start) checkHost(ctx context.Context) (err error) {
	done := s.progress.Step("Checking the host")
	sweep(ctx, s.cluster.Home, s.progress)
	s.host = probe.Probe(ctx, s.cluster.Home.Temp())
	checks := checksFor(s.cluster, s.old, s.host)
	if err := probe.Refusal(checks); err != nil {
		return fmt.Errorf("%w\nFor the whole report: kelp doctor", err)
	}
	if s.hostRanges, err = probe.Ranges(); err != nil {
		return err
	}
	if s.record, err = decideRecord(s.cluster, s.old, s.config, s.host, s.hostRanges); err != nil {
		return err
	}
	if err := choosePort(&s.record, s.config, s.membership.hostAddress(), s.progress); err != nil {
		return err
	}
	if s.images, err = images.Gather(ctx, s.config.Images, os.Environ(), images.Gathered{}); err != nil {
		return err
	}
	fromHost, err := hostfiles.For(s.config)
	if err != nil {
		return err
	}
	s.files, s.around.hostMounts = plan.Files{}, fromHost.Mounts
	maps.Copy(s.files, fromHost.Files)
	if home := filepath.Clean(os.Getenv("HOME")); filepath.IsAbs(home) && home != "/" {
		s.around.userHome = home
	}
	s.notes = slices.Concat(probe.Warnings(checks), fromHost.Notes)
	done()
	return nil
}

// shareFolder gives the node the volumes in the config's shared folder.
func (s *start) shareFolder(context.Context) error {
	folder := s.config.Storage.SharedFolder
	if folder == "" {
		return nil
	} else if s.isMixed() {
		return errors.New("storage.sharedFolder: a cluster that is not kelp's has its own storage; remove the setting")
	}
	m, id, err := hostfiles.SharedFolder(folder)
	if err == nil {
		err = sandbox.CheckMounts(append(slices.Clip(s.config.Mounts), m), string(s.cluster.Home))
	}
	if err != nil {
		return fmt.Errorf("storage.sharedFolder: %w", err)
	}
	s.around.hostMounts, s.around.sharedFolderID = append(s.around.hostMounts, m), id
	return nil
}

func (s *start) unpackPrograms(ctx context.Context) (err error) {
	if s.programs, err = unpack(ctx, s.cluster.Home, false, s.progress); err != nil {
		return err
	}
	return context.Cause(ctx)
}

// joinCluster makes the node a member, or asks whether it still is one.
func (s *start) joinCluster(ctx context.Context) error {
	if s.isMixed() {
		return s.joinMixed(ctx)
	} else if s.membership == nil {
		return nil
	}
	err := s.membership.confirm(ctx, &s.record, s.config, s.progress)
	s.around.self, s.around.members = &s.membership.self, s.membership.members
	return err
}

func (s *start) saveRecord(context.Context) error {
	s.record.Kubernetes, s.record.Advertised = version.Kubernetes, netip.AddrPort{}
	if self := s.around.self; self != nil && !self.API.Addr().IsLoopback() {
		s.record.Advertised = self.API
	}
	if err := s.cluster.Save(&s.record); err != nil || s.membership == nil {
		return err
	}
	return s.membership.saveFirstCertificate(&s.record)
}

// startKeeper hands the plan and both locks to a keeper, which starts the node.
func (s *start) startKeeper(ctx context.Context) (err error) {
	node := planNode(s.cluster, &s.record, s.config, s.host, s.around)
	files := etcFiles(&node, s.record.Node.MachineID)
	maps.Copy(files, s.files)
	s.keeper, err = keeper.Start(ctx, keeper.Launch{
		Cluster: s.cluster, Record: s.record, Plan: node, Mesh: s.membership.mesh(), Files: files, Images: s.images,
		Payload: s.programs.Dir, CgroupSource: s.host.Cgroups.Source, Notes: s.notes, AdmitRoot: asroot.Serving(),
	}, s.lock.File, s.programs.Lock)
	if err == nil {
		s.lock.HandOver()
		s.programs.Lock.Close()
	}
	return err
}

func (s *start) awaitComponents(ctx context.Context) (err error) {
	s.status, err = awaitChild(ctx, s.cluster, s.keeper, s.progress)
	return err
}

func (s *start) addContext(ctx context.Context) error { return addContext(ctx, s.cluster, s.options) }

// undo stops what the steps have started, and keeps all data. It returns the
// error to show for a step that failed with cause.
func (s *start) undo(cause error) error {
	c := s.cluster
	if s.keeper != nil {
		s.keeper.Abort()
		return fmt.Errorf("%w\nThe %s is stopped, with its data kept. For details: %s", cause, s.record.Noun(), Command(c, "logs"))
	}
	defer s.lock.Close()
	if s.programs != nil {
		s.programs.Lock.Close()
	}
	if !c.Exists() {
		// A joiner's key stays, and so its folder: the cluster may know it already.
		for _, path := range []string{c.Node().ClaimFile(), c.Node().Lock(), string(c.Node()), filepath.Dir(string(c.Node())), c.Dir()} {
			_ = os.Remove(path)
		}
	}
	return cause
}
