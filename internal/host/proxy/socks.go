package proxy

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"syscall"
)

// The numbers are those of RFC 1928.
const (
	socksVersion = 5

	noAuthentication, noMethod = 0, 0xff
	commandConnect             = 1
	addressIPv4, addressName   = 1, 3
	addressIPv6                = 4
)

// socksCode is the result that a reply carries.
type socksCode byte

const (
	succeeded           socksCode = 0
	hostUnreachable     socksCode = 4
	connectionRefused   socksCode = 5
	commandNotSupported socksCode = 7
	addressNotSupported socksCode = 8
)

func (c socksCode) Error() string { return "SOCKS5 reply " + strconv.Itoa(int(c)) }

// reply names no address of the proxy's, which a client that only connects does not need.
func (c socksCode) reply() []byte {
	return []byte{socksVersion, byte(c), 0, addressIPv4, 0, 0, 0, 0, 0, 0}
}

func serveSOCKS(client peeked) {
	defer client.Close()
	address, err := readSOCKS(client)
	if code, ok := errors.AsType[socksCode](err); ok {
		_, _ = client.Write(code.reply())
	}
	if err != nil {
		return
	}
	if server, err := dialer.Dial("tcp", address); errors.Is(err, syscall.ECONNREFUSED) {
		_, _ = client.Write(connectionRefused.reply())
	} else if err != nil {
		_, _ = client.Write(hostUnreachable.reply())
	} else {
		tunnel(client, server, succeeded.reply())
	}
}

// readSOCKS greets a client, and returns the address that it asks for. It reads no further.
func readSOCKS(client io.ReadWriter) (address string, err error) {
	// After an error it reads nothing, and gives zeros.
	read := func(size int) []byte {
		data := make([]byte, size)
		if err == nil {
			_, err = io.ReadFull(client, data)
		}
		return data
	}
	if methods := read(int(read(2)[1])); err != nil {
		return "", err
	} else if !slices.Contains(methods, noAuthentication) {
		_, _ = client.Write([]byte{socksVersion, noMethod})
		return "", errors.New("the client insists on a login")
	}
	_, err = client.Write([]byte{socksVersion, noAuthentication})
	var host string
	switch header := read(4); {
	case err != nil:
	case header[0] != socksVersion || header[1] != commandConnect:
		err = commandNotSupported
	case header[3] == addressIPv4:
		host = netip.AddrFrom4([4]byte(read(4))).String()
	case header[3] == addressIPv6:
		host = netip.AddrFrom16([16]byte(read(16))).String()
	case header[3] == addressName:
		host = string(read(int(read(1)[0])))
	default:
		err = addressNotSupported
	}
	port := binary.BigEndian.Uint16(read(2))
	return net.JoinHostPort(host, strconv.Itoa(int(port))), err
}
