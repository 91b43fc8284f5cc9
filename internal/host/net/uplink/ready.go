package uplink

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/sys/netns"
)

// arpEvery is how often a driver's program is asked, until it answers.
const arpEvery = 20 * time.Millisecond

// AwaitDriver returns once the program on the tap device, if there is one,
// answers ARP, which shows that it has the device and handles its packets.
func (l *Link) AwaitDriver(ctx context.Context) error {
	if !slices.Contains(tapDrivers, l.driver) {
		return nil
	}
	// A thread of its own makes the call safe beside Close.
	thread, err := netns.Join(l.gateway.Namespace())
	if err != nil {
		return err
	}
	defer thread.Close()
	var link *net.Interface
	var socket *os.File
	err = thread.Do(func() (err error) {
		if link, err = net.InterfaceByName(outLink); err == nil {
			socket, err = openARP(link.Index)
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("watch the link to %s: %w", l.driver, err)
	}
	defer socket.Close()

	own, router := tapWays[0].Address.AsSlice(), tapWays[0].Router.AsSlice()
	// arp is what follows a frame's two addresses, up to the operation.
	arp := func(operation byte) []byte { return []byte{0x08, 0x06, 0, 1, 0x08, 0, 6, 4, 0, operation} }
	request := slices.Concat(bytes.Repeat([]byte{0xff}, 6), link.HardwareAddr, arp(1), link.HardwareAddr, own, make([]byte, 6), router)
	for frame := make([]byte, len(request)); ctx.Err() == nil; {
		// This fails, or the request is lost, while the program has not opened the device.
		_, _ = socket.Write(request)
		if err := socket.SetReadDeadline(time.Now().Add(arpEvery)); err != nil {
			return err
		}
		for {
			n, err := socket.Read(frame)
			if errors.Is(err, os.ErrDeadlineExceeded) {
				break
			} else if n == len(frame) && bytes.HasPrefix(frame[12:], arp(2)) && bytes.HasPrefix(frame[28:], router) {
				return nil
			}
		}
	}
	return fmt.Errorf("%s passes no packets, so the cluster reaches nothing outside", l.driver)
}

func openARP(link int) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	arp := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ARP))
	if err := unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: arp, Ifindex: link}); err != nil {
		unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), "arp"), nil
}
