package agent

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/net/ports"
	"kelp/internal/net/quota"
)

const statusTimeout = 5 * time.Second

// Status is the agent's state.
type Status struct {
	Ports []ports.Result `json:"ports"`
	Flows quota.Usage    `json:"flows"`
}

// StatusPair makes the channel over which the keeper asks for the Status. A
// question is a pipe for the answer, so no agent finds another's half-read one.
func StatusPair() (keeper, agent *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	return os.NewFile(uintptr(fds[0]), "status"), os.NewFile(uintptr(fds[1]), "status"), nil
}

// AskStatus asks over the keeper's end of a StatusPair.
func AskStatus(ctx context.Context, keeper *os.File) (s Status, err error) {
	r, w, err := os.Pipe()
	if err != nil {
		return s, err
	}
	defer r.Close()
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	context.AfterFunc(ctx, func() { r.Close() })

	err = unix.Sendmsg(int(keeper.Fd()), []byte{0}, unix.UnixRights(int(w.Fd())), nil, unix.MSG_DONTWAIT)
	if w.Close(); err == nil {
		err = json.NewDecoder(r).Decode(&s)
	}
	if ctx.Err() != nil {
		err = ctx.Err()
	}
	if err != nil {
		return s, fmt.Errorf("the network agent does not answer: %w", err)
	}
	return s, nil
}

func serveStatus(ctx context.Context, file *os.File, status func() Status) error {
	conn, err := net.FileConn(file)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	for control := make([]byte, unix.CmsgSpace(4)); ; {
		_, size, _, _, err := conn.(*net.UnixConn).ReadMsgUnix(make([]byte, 1), control)
		if ctx.Err() != nil {
			return nil
		} else if err != nil {
			return err
		}
		messages, _ := unix.ParseSocketControlMessage(control[:size])
		for _, m := range messages {
			fds, _ := unix.ParseUnixRights(&m)
			for _, fd := range fds {
				pipe := os.NewFile(uintptr(fd), "answer")
				// The keeper may have stopped waiting.
				_ = json.NewEncoder(pipe).Encode(status())
				pipe.Close()
			}
		}
	}
}
