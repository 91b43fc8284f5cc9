package flannel

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// finishPackets makes the kernel segment and checksum what enters the link. It
// would leave both to a network card, and the agent's socket would get large
// packets with wrong checksums inside.
func finishPackets(link string) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	// These are the kernel's ifreq and ethtool_value.
	request := struct {
		name  [unix.IFNAMSIZ]byte
		value *[2]uint32
		_     [16]byte
	}{value: &[2]uint32{unix.ETHTOOL_STXCSUM, 0}}
	copy(request.name[:], link)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return errno
	}
	return nil
}
