package singleid

import (
	"bytes"
	"os"
	"path"
	"path/filepath"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/moby/sys/user"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"kelp/internal/sys/untrusted"
)

const maxPasswd = 16 << 20

// home returns a user's home by the container's /etc/passwd, which may come
// from a volume. As with runc, that of an unknown user is "/".
func home(root string, mounts []specs.Mount, uid uint32) string {
	const passwd = "/etc/passwd"
	dir, name := root, passwd
	for _, m := range mounts {
		if rest, ok := strings.CutPrefix(passwd+"/", path.Clean(m.Destination)+"/"); ok && m.Type == "bind" {
			if dir, name = m.Source, rest; rest == "" {
				dir, name = filepath.Split(m.Source)
			}
		}
	}
	data, _ := readIn(dir, name)
	users, _ := user.ParsePasswdFilter(bytes.NewReader(data), func(u user.User) bool { return u.Uid == int(uid) })
	if len(users) == 0 || users[0].Home == "" {
		return "/"
	}
	return users[0].Home
}

// readIn reads a file as if dir were the root.
func readIn(dir, name string) ([]byte, error) {
	dir = filepath.Clean(dir)
	resolved, err := securejoin.SecureJoin(dir, name)
	if err != nil {
		return nil, err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	return untrusted.ReadFile(root, strings.TrimPrefix(resolved, dir+"/"), maxPasswd)
}
