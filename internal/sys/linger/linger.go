// Package linger keeps a TCP connection from being reset when its owner closes it.
//
// The kernel resets a closed connection as soon as the peer sends anything more, and
// drops what it has not delivered yet. A peer that reads slowly and sends pings thus
// loses the end of its data. Here a second descriptor keeps the socket open meanwhile,
// which needs no help from the code that owns the connection.
package linger

import (
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// checkEvery is how late the peer may learn that the owner has closed the connection.
	checkEvery = 200 * time.Millisecond
	// maxWait is how long the peer then has to read the rest.
	maxWait = time.Hour
)

// holding has the addresses of each connection that is held.
var holding sync.Map

// Upgrade is Hold for the connection of a request that asks for another protocol.
func Upgrade(r *http.Request) {
	local, ok := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
	if ok && r.ProtoMajor == 1 && r.Header.Get("Upgrade") != "" {
		Hold(local.String(), r.RemoteAddr)
	}
}

// Hold acts on this process's connection between two addresses, and reports whether there is one.
func Hold(local, remote string) (found bool) {
	// A connection may carry several requests. Two holders would each wait for the other.
	key := [2]string{local, remote}
	if _, again := holding.LoadOrStore(key, true); again {
		return true
	}
	defer func() {
		if !found {
			holding.Delete(key)
		}
	}()
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		owners, err := strconv.Atoi(entry.Name())
		if err != nil || !connects(owners, local, remote) {
			continue
		}
		held, err := unix.FcntlInt(uintptr(owners), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return false
		}
		// The number may have gone to another file meanwhile.
		if !connects(held, local, remote) {
			unix.Close(held)
			return false
		}
		go func() {
			defer holding.Delete(key)
			finish(held, owners)
		}()
		return true
	}
	return false
}

func finish(held, owners int) {
	for id := inode(held); inode(owners) == id; {
		time.Sleep(checkEvery)
	}
	socket := os.NewFile(uintptr(held), "socket")
	defer socket.Close()
	if unix.Shutdown(held, unix.SHUT_WR) == nil && socket.SetReadDeadline(time.Now().Add(maxWait)) == nil {
		_, _ = io.Copy(io.Discard, socket) // However it ends, there is no more to deliver.
	}
}

func inode(fd int) uint64 {
	var st unix.Stat_t
	if unix.Fstat(fd, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFSOCK {
		return 0
	}
	return st.Ino
}

func connects(fd int, local, remote string) bool {
	return address(unix.Getpeername(fd)) == remote && address(unix.Getsockname(fd)) == local
}

func address(a unix.Sockaddr, _ error) string {
	switch a := a.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(a.Addr), uint16(a.Port)).String()
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(a.Addr).Unmap(), uint16(a.Port)).String()
	}
	return ""
}
