//go:build e2e

package chaos

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
)

// query runs SQL in the database, through its published port, and returns the
// rows' one column. It speaks just enough of the protocol for a trusted user,
// since starting psql for each write would cost more than the kills do.
func (u *user) query(ctx context.Context, sql string) (rows []string, err error) {
	conn, err := u.Dial(ctx, "tcp", "127.0.0.1:30432")
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	message := func(kind, body string) string {
		return kind + string(binary.BigEndian.AppendUint32(nil, uint32(4+len(body)))) + body
	}
	const version3 = "\x00\x03\x00\x00"
	if _, err := io.WriteString(conn, message("", version3+"user\x00postgres\x00\x00")+message("Q", sql+"\x00")+message("X", "")); err != nil {
		return nil, err
	}
	// The server says that it is ready after the login, and after the commit.
	for in, ready := bufio.NewReader(conn), 0; ready < 2; {
		var header struct {
			Kind   byte
			Length uint32
		}
		if err := binary.Read(in, binary.BigEndian, &header); err != nil {
			return nil, err
		}
		body, err := io.ReadAll(io.LimitReader(in, int64(header.Length)-4))
		switch {
		case err != nil || len(body) != int(header.Length)-4:
			return nil, io.ErrUnexpectedEOF
		case header.Kind == 'E':
			return nil, fmt.Errorf("PostgreSQL says %q", body)
		case header.Kind == 'D':
			rows = append(rows, string(body[6:])) // After the count of columns, and this one's length.
		case header.Kind == 'Z':
			ready++
		}
	}
	return rows, nil
}
