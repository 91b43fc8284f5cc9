package pointtopoint

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// OnRemoval calls removed whenever a link of the calling thread's network namespace may have gone, until ctx ends.
func OnRemoval(ctx context.Context, removed func()) error {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK)
	if err != nil {
		return fmt.Errorf("watch the network's links: %w", err)
	}
	context.AfterFunc(ctx, socket.Close)
	go func() {
		for {
			messages, _, err := socket.Receive()
			// With ENOBUFS the kernel has dropped some news.
			if err != nil && !errors.Is(err, unix.ENOBUFS) {
				return
			} else if err != nil || slices.ContainsFunc(messages, func(m syscall.NetlinkMessage) bool { return m.Header.Type == unix.RTM_DELLINK }) {
				removed()
			}
		}
	}()
	return nil
}
