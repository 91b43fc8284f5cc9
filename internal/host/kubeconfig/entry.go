package kubeconfig

import (
	"encoding/base64"
	"errors"
	"io"
	"regexp"
)

var (
	ownName   = regexp.MustCompile(`^kelp-[a-z0-9-]{1,40}$`)
	ownServer = regexp.MustCompile(`^https://127\.0\.0\.1:[0-9]{1,5}$`)
)

// ReadEntry reads a kubeconfig of kelp's from someone who is not trusted. It takes
// nothing that could make kubectl run a program, read a file or call another host.
// It returns io.EOF if r is empty.
func ReadEntry(r io.Reader) (e Entry, _ error) {
	data, err := io.ReadAll(io.LimitReader(r, 1<<20))
	if err == nil && len(data) == 0 {
		err = io.EOF
	}
	if err != nil {
		return e, err
	}
	doc, err := parse(data)
	if err != nil {
		return e, errors.New("the cluster's kubeconfig is malformed")
	}
	e.Name = value(doc.root, currentContext)
	cluster, user := doc.fields(sections[0], e.Name), doc.fields(sections[2], e.Name)
	e.Server = value(cluster, "server")
	// What does not decode is left out, and kubectl says so.
	e.CA, _ = base64.StdEncoding.DecodeString(value(cluster, "certificate-authority-data"))
	e.Cert, _ = base64.StdEncoding.DecodeString(value(user, "client-certificate-data"))
	e.Key, _ = base64.StdEncoding.DecodeString(value(user, "client-key-data"))
	if !ownName.MatchString(e.Name) || !ownServer.MatchString(e.Server) {
		return Entry{}, errors.New("the cluster's kubeconfig is not for a cluster of kelp's on this host")
	}
	return e, nil
}
