package pki

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/rotation"
	"kelp/internal/sys/atomicfile"
)

// Rotation is what a control-plane node stores while the cluster's keys are being
// replaced. One write of it changes the stage, and Apply derives the other files.
type Rotation struct {
	Stage rotation.Stage `json:"stage"`
	Old   Files          `json:"old"`
	New   Files          `json:"new"`
}

// ErrRotating refuses what must wait for the end of a rotation.
var ErrRotating = errors.New("the cluster's keys are being replaced; run kelp rotate on a control-plane node's host to finish that")

// maxEndorsements is how many rotations a process can outlive with the authority that it read at its start.
const maxEndorsements = 4

// NewKeys makes the keys that follow those of the control-plane node with this data.
func NewKeys(data *os.Root, now time.Time) (Files, error) {
	s := store{data, now}
	old, err := s.sharedFiles()
	if err != nil {
		return nil, err
	}
	account, err := newKey()
	if err != nil {
		return nil, err
	}
	keys := Files{nodefs.ServiceAccountKey: keyPEM(account), nodefs.EncryptionKey: newEncryptionKey()}
	for certPath, keyPath := range map[string]string{nodefs.CACert: nodefs.CAKey, nodefs.FrontProxyCACert: nodefs.FrontProxyCAKey, nodefs.EtcdCACert: nodefs.EtcdCAKey} {
		if old[certPath] == nil {
			continue
		}
		before, err := s.pair(certPath, keyPath)
		if err != nil {
			return nil, err
		}
		key, err := newKey()
		if err != nil {
			return nil, err
		}
		template := authorityTemplate(before.cert.Subject.CommonName)
		var endorsements []*x509.Certificate
		if certPath == nodefs.CACert {
			template = authorityTemplate(laterAuthorityName(ClusterID(before.cert.Raw), Fingerprint(key.Public())))
			endorsement, err := s.sign(template, key.Public(), before, authorityLife)
			if err != nil {
				return nil, err
			}
			endorsements = append([]*x509.Certificate{endorsement}, certificates(old[keyPath])...)
		}
		after, err := s.issue(template, key, pair{template, key}, authorityLife)
		if err != nil {
			return nil, err
		}
		keys[certPath] = after.certPEM()
		keys[keyPath] = append(keyPEM(key), certificatesPEM(endorsements[:min(len(endorsements), maxEndorsements)]...)...)
	}
	return keys, nil
}

// sharedFiles reads sharedKeys. Those of etcd exist only once other hosts can join.
func (s store) sharedFiles() (Files, error) {
	files := Files{}
	for _, path := range sharedKeys {
		text, err := s.read(path)
		if errors.Is(err, fs.ErrNotExist) && isEtcds(path) {
			continue
		} else if err != nil {
			return nil, err
		}
		files[path] = text
	}
	return files, files.check()
}

func isEtcds(path string) bool { return path == nodefs.EtcdCACert || path == nodefs.EtcdCAKey }

func (f Files) check() error {
	for _, path := range sharedKeys {
		if isEtcds(path) && f[nodefs.EtcdCACert] == nil && f[nodefs.EtcdCAKey] == nil {
			continue
		} else if err := checkContent(path, f[path]); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	return nil
}

// NewRotation returns the first stage of a rotation from the node's keys to those of NewKeys.
func NewRotation(data *os.Root, keys Files) (*Rotation, error) {
	old, err := store{data: data}.sharedFiles()
	if err == nil {
		err = keys.check()
	}
	return &Rotation{Stage: rotation.Trust, Old: old, New: keys}, err
}

// ReadRotation returns nil unless a rotation is unfinished.
func ReadRotation(data *os.Root) (*Rotation, error) {
	text, err := store{data: data}.read(nodefs.Rotation)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var r Rotation
	if err == nil {
		err = json.Unmarshal(text, &r)
	}
	if err == nil && (r.Stage < rotation.Trust || r.Stage > rotation.Drop) {
		err = errors.New("it has no stage")
	}
	if err == nil {
		err = errors.Join(r.Old.check(), r.New.check())
	}
	if err != nil {
		return nil, fmt.Errorf("%s/%s is damaged (%w); copy it from another control-plane node, or restore a snapshot", data.Name(), relative(nodefs.Rotation), err)
	}
	return &r, nil
}

// OwnRotation is ReadRotation inside the node.
func OwnRotation() (*Rotation, error) {
	data, err := os.OpenRoot(nodefs.Var)
	if err != nil {
		return nil, err
	}
	defer data.Close()
	return ReadRotation(data)
}

// Save stores r.
func (r *Rotation) Save(data *os.Root) error {
	text, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return store{data: data}.write(nodefs.Rotation, text)
}

// EndRotation removes the stored Rotation, and with it the old keys.
func EndRotation(data *os.Root) error { return atomicfile.RemoveIn(data, relative(nodefs.Rotation)) }

// Accepted returns the contents of one of the shared files that count at r's
// stage. The first is the one that signs or encrypts.
func (r *Rotation) Accepted(path string) [][]byte {
	return slices.DeleteFunc(accepted(r.Stage, r.Old[path], r.New[path]), func(text []byte) bool { return text == nil })
}

func accepted[T any](stage rotation.Stage, old, next T) []T {
	switch {
	case stage < rotation.Sign:
		return []T{old, next}
	case stage < rotation.Drop:
		return []T{next, old}
	}
	return []T{next}
}

// Authorities returns, as PEM, those of the cluster's authorities that count at r's stage.
func (r *Rotation) Authorities() []byte { return r.bundle(nodefs.CACert) }

func (r *Rotation) bundle(path string) (text []byte) {
	for _, file := range r.Accepted(path) {
		text = append(text, certificatesPEM(certificates(file)[0])...)
	}
	return text
}

// Progress is that of a node whose processes have not yet followed r.
func (r *Rotation) Progress() rotation.Progress {
	return rotation.Progress{From: Fingerprints(r.Old[nodefs.CACert])[0], To: Fingerprints(r.New[nodefs.CACert])[0], Stage: r.Stage, Finished: r.Stage - 1}
}

// Apply brings the shared files to r's stage. Ensure then issues the certificates anew.
func (r *Rotation) Apply(data *os.Root) error {
	s := store{data: data}
	for _, path := range sharedKeys {
		if r.New[path] == nil {
			continue
		}
		present, _ := s.read(path)
		wanted, same := r.Accepted(path)[0], bytes.Equal
		if strings.HasSuffix(path, ".crt") {
			wanted, same = r.bundle(path), sameKeys // It may have been renewed.
		}
		if !same(present, wanted) {
			if err := s.write(path, wanted); err != nil {
				return err
			}
		}
	}
	return nil
}

// WorkerAuthorities returns those of the known authorities, all as PEM, that count for a worker at p's stage.
func WorkerAuthorities(known []byte, p rotation.Progress) (text []byte, _ error) {
	certs := certificates(known)
	for _, key := range accepted(p.Stage, p.From, p.To) {
		i := slices.IndexFunc(certs, func(c *x509.Certificate) bool { return Fingerprint(c.PublicKey) == key })
		if i >= 0 {
			text = append(text, certificatesPEM(certs[i])...)
		} else if key == p.To || p.Stage == rotation.Trust { // One that has joined later never had the old.
			return nil, fmt.Errorf("the node lacks the authority %.8s", key)
		}
	}
	return text, nil
}

// Trust makes a worker that has other authorities use these, which are PEM.
func Trust(data *os.Root, authorities []byte) error {
	s := store{data: data}
	if present, _ := s.read(nodefs.CACert); len(certificates(present)) == 0 || sameKeys(present, authorities) {
		return nil
	}
	return s.write(nodefs.CACert, authorities)
}

// OwnEpoch, inside a node, differs between any two stages, and before and after a rotation.
func OwnEpoch() [sha256.Size]byte {
	key, _ := os.ReadFile(nodefs.CAKey)
	stored, _ := os.ReadFile(nodefs.Rotation)
	return sha256.Sum256(append(key, stored...))
}
