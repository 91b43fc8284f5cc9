// Command hostpathplugin has only the proxy mode of the CSI driver of that name.
// Upstream's DRA tests use it to lead the kubelet's calls to a driver in the test.
package main

import (
	"flag"
	"io"
	"log"
	"net"
	"os"
	"strings"
)

func main() {
	flag.Int("v", 0, "is ignored")
	near, far := flag.String("endpoint", "", "the kubelet's socket"), flag.String("proxy-endpoint", "", "the test's port, as tcp://:PORT")
	flag.Parse()
	path := strings.TrimPrefix(*near, "unix://")
	_ = os.Remove(path) // An earlier run may have left it.
	kubelet, test := must(net.Listen("unix", path)), must(net.Listen("tcp", strings.TrimPrefix(*far, "tcp://")))
	for {
		// Both sides connect, and each pair is joined.
		a, b := must(kubelet.Accept()), must(test.Accept())
		go relay(a, b)
		go relay(b, a)
	}
}

func relay(from, to net.Conn) {
	_, _ = io.Copy(to, from) // Either side learns of a failure by the close.
	to.Close()
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
