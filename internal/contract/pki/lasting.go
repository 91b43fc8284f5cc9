package pki

import (
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
)

// lastingKeys change only in a rotation. cost is what a new one would do to the cluster.
var lastingKeys = []struct{ path, cost string }{
	{nodefs.EncryptionKey, "no Secret could be read"},
	{nodefs.CAKey, "no kubeconfig, pod or other node would trust the cluster"},
	{nodefs.ServiceAccountKey, "no service account's token would be valid"},
	{nodefs.FrontProxyCAKey, "aggregated APIs would not trust the API server"},
	{nodefs.EtcdCAKey, "etcd's other members would not trust this one"},
}

// CheckKeys fails, with the file and the remedy, if a cluster that has been up
// has lost a key on which stored objects or issued credentials depend.
func CheckKeys(data *os.Root, n *plan.Node) error {
	s := store{data: data}
	if _, err := data.Stat(relative(nodefs.PKI)); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("the cluster's keys, %s, are missing; %s", n.Folder.OnHost(nodefs.PKI), n.LossRemedy())
	}
	for _, key := range lastingKeys {
		if key.path == nodefs.EtcdCAKey && !s.needsOldEtcdKey(n) {
			continue
		}
		if err := s.checkFile(key.path); err != nil {
			fault := fmt.Sprintf("is damaged (%v)", err)
			if errors.Is(err, fs.ErrNotExist) {
				fault = "is missing"
			}
			return fmt.Errorf("the key %s %s, and with a new one %s; %s", n.Folder.OnHost(key.path), fault, key.cost, keyRemedy(n, key.path))
		}
	}
	if ca, err := s.pair(nodefs.CACert, nodefs.CAKey); err == nil && !ca.key.PublicKey.Equal(ca.cert.PublicKey) {
		return fmt.Errorf("the key %s is not that of the cluster's authority, %s; %s", n.Folder.OnHost(nodefs.CAKey), path.Base(nodefs.CACert), keyRemedy(n, nodefs.CAKey))
	}
	return nil
}

// needsOldEtcdKey is false until other hosts can join, which is when that key is made.
func (s store) needsOldEtcdKey(n *plan.Node) bool {
	has := func(file string) bool { _, err := s.data.Lstat(relative(file)); return err == nil }
	return n.Shared() && (len(n.Servers) > 1 || has(nodefs.EtcdCAKey) || has(nodefs.EtcdCACert) || has(nodefs.EtcdPeer.File()))
}

func keyRemedy(n *plan.Node, key string) string {
	// The user may choose a new key where that loses no data.
	anew := "make a new one: openssl ecparam -name prime256v1 -genkey -noout -out " + n.Folder.OnHost(key)
	fromSnapshot := "take it from a snapshot (tar -xOf FILE keys/" + path.Base(key) + ") or another backup"
	switch {
	case n.Role.HasJoined() || len(n.Servers) > 1:
		return "copy that file from another control-plane node, or from a backup"
	case key == nodefs.EtcdCAKey:
		return "put it back from a backup or, since there is no other member now, " + anew
	case key == nodefs.FrontProxyCAKey:
		return fromSnapshot + ", or " + anew + ", and then restart their pods"
	}
	return fromSnapshot + ", or run kelp --name " + n.Folder.Name + " delete, which removes all its data"
}

// checkFile fails unless one of sharedKeys is there and can be parsed.
func (s store) checkFile(file string) error {
	text, err := s.read(file)
	if err != nil {
		return err
	}
	return checkContent(file, text)
}

func checkContent(file string, text []byte) error {
	switch {
	case len(text) == 0:
		return errors.New("it is empty")
	case file == nodefs.EncryptionKey:
		if key, err := base64.StdEncoding.AppendDecode(nil, text); err != nil || len(key) != 32 {
			return errors.New("it is not 32 bytes in base64")
		}
	case strings.HasSuffix(file, ".crt"):
		if _, err := x509.ParseCertificate(findBlock(text, certBlock)); err != nil {
			return errors.New("it is not a whole certificate")
		}
	default:
		if _, err := x509.ParseECPrivateKey(findBlock(text, keyBlock)); err != nil {
			return errors.New("it is not a whole EC private key")
		}
	}
	return nil
}
