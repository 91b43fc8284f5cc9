// Package registry runs Debian's build of the reference registry on a test
// host, and fills it with test images.
package registry

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/crypto/bcrypt"

	"kelp/test/images"
	"kelp/test/testca"
	"kelp/test/testhost"
)

// Username is the one account of the Private endpoint.
const Username = "reader"

// Registry serves one store of images in three ways, until its host closes.
type Registry struct {
	Host *testhost.Host
	// Plain, TLS and Private are registry names, as in an image reference.
	// Private has TLS too, and wants Username and Password.
	Plain, TLS, Private string
	Password            string
	// CA is the PEM authority of the TLS endpoints.
	CA string

	user   *testhost.User
	pushed sync.Map // by name, a func() error that pushes once
}

// Start adds the host "registry" to the network, with an empty registry.
func Start(ctx context.Context, n *testhost.Network) (*Registry, error) {
	files, err := images.Unpacked(ctx, "docker-registry")
	if err != nil {
		return nil, err
	}
	h, err := n.AddHost("registry")
	if err != nil {
		return nil, err
	}
	u, err := h.AddUser("registry", testhost.UserOptions{SubIDs: testhost.NoSubIDs})
	if err != nil {
		return nil, err
	}
	name := h.DNSName()
	cert, err := testca.Issue(name, h.IPv4.String(), h.IPv6.String())
	if err != nil {
		return nil, err
	}
	r := &Registry{Host: h, Plain: name + ":5000", TLS: name, Private: name + ":5443", Password: rand.Text(), CA: cert.CA, user: u}
	hash, err := bcrypt.GenerateFromPassword([]byte(r.Password), bcrypt.MinCost)
	if err := errors.Join(err,
		h.Sysctl("net/ipv4/ip_unprivileged_port_start=443"),
		u.Install(filepath.Join(files, "usr/bin/docker-registry"), "registry"),
		u.WriteFile("tls.crt", cert.Cert, 0o600),
		u.WriteFile("tls.key", cert.Key, 0o600),
		u.WriteFile("htpasswd", Username+":"+string(hash)+"\n", 0o600),
	); err != nil {
		return nil, err
	}
	const (
		tls  = "  tls: {certificate: tls.crt, key: tls.key}\n"
		auth = "auth: {htpasswd: {realm: test, path: htpasswd}}\n"
	)
	return r, errors.Join(r.serve(ctx, "5000", ""), r.serve(ctx, "443", tls), r.serve(ctx, "5443", tls+auth))
}

func (r *Registry) serve(ctx context.Context, port, settings string) error {
	config := fmt.Sprintf("version: 0.1\nlog: {level: error}\nstorage: {filesystem: {rootdirectory: %q}}\nhttp:\n  addr: ':%s'\n%s",
		r.user.Path("store"), port, settings)
	if err := r.user.WriteFile(port+".yaml", config, 0o600); err != nil {
		return err
	}
	cmd := r.user.Command(context.WithoutCancel(ctx), "sh", "-c", `exec registry serve "$0.yaml" >>access.log 2>&1`, port)
	if err := cmd.Start(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
		if conn, err := r.Host.Dial(ctx, "tcp", "127.0.0.1:"+port); err == nil {
			return conn.Close()
		}
	}
	log, err := r.Log()
	return errors.Join(fmt.Errorf("the registry did not open port %s:\n%s", port, log), err)
}

// Log is every request so far, one to a line.
func (r *Registry) Log() (string, error) {
	data, err := os.ReadFile(r.user.Path("access.log"))
	return string(data), err
}

// Push builds the image if need be, and makes it available as im.Name on every
// endpoint. A name is pushed only once.
func (r *Registry) Push(ctx context.Context, im images.Image) error {
	ctx = context.WithoutCancel(ctx) // later callers share the result
	push, _ := r.pushed.LoadOrStore(im.Name, sync.OnceValue(func() error {
		layout, err := im.Layout(ctx)
		if err == nil {
			_, err = r.Host.Root().Run(ctx, "skopeo", "--insecure-policy", "copy", "--dest-tls-verify=false",
				"oci:"+layout, "docker://127.0.0.1:5000/"+im.Name)
		}
		return err
	}))
	return push.(func() error)()
}
