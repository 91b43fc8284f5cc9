package cni

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/connect"
	"kelp/internal/sys/pointtopoint"
)

// Program is what a program of kelp connect has in place of a Pod.
type Program struct {
	Labels map[string]string `json:"labels,omitempty"`
	// Service is the one that the program serves, at Ports, if any.
	Service string        `json:"service,omitempty"`
	Ports   []ServicePort `json:"ports,omitempty"`
	// Families are the Service's IP versions.
	Families []string `json:"families,omitempty"`
}

// ServicePort is where a program serves one port of its Service.
type ServicePort struct {
	connect.Port
	// Name is the port's name in the Service, and TargetName its name in the Service's pods.
	Name        string  `json:"name,omitempty"`
	TargetName  string  `json:"targetName,omitempty"`
	AppProtocol *string `json:"appProtocol,omitempty"`
}

// ProgramsAnnotation lists a Node's programs, for the other nodes' policies.
const ProgramsAnnotation = "kelp/connected-programs"

// AnnouncedPrograms reads ProgramsAnnotation. One that is damaged lists nothing.
func AnnouncedPrograms(annotations map[string]string) (all []Attachment) {
	if json.Unmarshal([]byte(annotations[ProgramsAnnotation]), &all) != nil {
		return nil
	}
	return slices.DeleteFunc(all, func(a Attachment) bool { return a.Program == nil })
}

// Programs are the Attachments that have a Program.
func (s State) Programs() ([]Attachment, error) { return s.attachments(connect.IsLink) }

// programInterface stands in a lease for the name of a program's interface.
const programInterface = "eth0"

// AttachProgram gives addresses to the program whose link the host has made, and returns once
// its policies are in force. A failure's remains are for DetachProgram.
func (s State) AttachProgram(ctx context.Context, a Attachment, podSlices []netip.Prefix) (addrs []connect.Addr, _ error) {
	node, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	defer node.Close()
	link, err := node.LinkByName(a.Link)
	if err != nil {
		return nil, fmt.Errorf("find the program's link: %w", err)
	}
	if a.Addrs, err = s.allocate(podSlices, a.Link, programInterface); err != nil {
		return nil, err
	}
	a.Created = time.Now()
	if err := errors.Join(s.save(a), tuneIPv6(a), s.awaitPolicy(ctx, a.Link)); err != nil {
		return nil, err
	} else if err := node.LinkSetUp(link); err != nil {
		return nil, fmt.Errorf("bring the program's link up: %w", err)
	}
	programMAC, _ := connect.MACs(a.Link)
	for i, addr := range a.Addrs {
		via := gateway(podSlices[i])
		if err := pointtopoint.Configure(node, link, via, addr, programMAC); err != nil {
			return nil, fmt.Errorf("route to %s: %w", addr, err)
		}
		addrs = append(addrs, connect.Addr{Own: addr, Gateway: via})
	}
	return addrs, nil
}

// DetachProgram undoes AttachProgram.
func (s State) DetachProgram(ctx context.Context, link string) error {
	return s.detach(ctx, link, link, programInterface)
}
