package join

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"kelp/internal/contract/login"
	"kelp/internal/sys/untrusted"
)

const (
	rbacGroup      = "rbac.authorization.k8s.io"
	rbacPath       = "/apis/" + rbacGroup + "/v1"
	rolesPath      = rbacPath + "/clusterroles"
	namespacesPath = "/api/v1/namespaces"

	// PodSecurityLabel is how a namespace limits what its pods may ask for.
	PodSecurityLabel = "pod-security.kubernetes.io/enforce"
)

// object is the part of a ClusterRole or a Namespace that logins use.
type object struct {
	Metadata struct {
		metadata
		UID               string            `json:"uid,omitempty"`
		Labels            map[string]string `json:"labels,omitempty"`
		DeletionTimestamp time.Time         `json:"deletionTimestamp,omitzero"`
	} `json:"metadata"`
}

func newObject(name string, labels, annotations map[string]string) (o object) {
	o.Metadata.Name, o.Metadata.Labels, o.Metadata.Annotations = name, labels, annotations
	return o
}

// Rights are what a new login may do: nothing, or a ClusterRole in some namespaces or in all.
type Rights struct {
	Role       string   `json:"role,omitempty"`
	Namespaces []string `json:"namespaces,omitempty"`
}

// LoginInfo is all of a login that is no secret.
type LoginInfo struct {
	Name string `json:"name"`
	// User and Groups are its subjects in RBAC.
	User   string   `json:"user"`
	Groups []string `json:"groups"`
	// Rights are those with which it was made.
	Rights
	Created time.Time `json:"created"`
	Expires time.Time `json:"expires"`
}

// NewLogin is a login that has just been made.
type NewLogin struct {
	LoginInfo
	Token string
	// Made are the namespaces that were made for it, and Unguarded those that allow privileged pods.
	Made, Unguarded []string
}

// CreateLogin makes a login, and returns once it works. ca has the cluster's CA certificates, in PEM.
func (a *Admin) CreateLogin(ctx context.Context, name string, groups []string, life time.Duration, rights Rights, ca []byte) (made NewLogin, err error) {
	if rights.Role != "" {
		if err := a.api.call(ctx, http.MethodGet, rolesPath+"/"+url.PathEscape(rights.Role), nil, nil); refused(err, http.StatusNotFound) {
			return made, fmt.Errorf("--role: there is no ClusterRole %q; the usual ones are view, edit and admin", rights.Role)
		} else if err != nil {
			return made, err
		}
	}
	l, token := login.New(name, groups, time.Now().Add(life), ca)
	record := newObject(login.Prefix+name, map[string]string{login.Label: l.ID()}, l.Annotations())
	record.Metadata.Annotations[login.RoleAnnotation] = rights.Role
	record.Metadata.Annotations[login.NamespacesAnnotation] = strings.Join(rights.Namespaces, ",")
	if err := a.api.call(ctx, http.MethodPost, rolesPath, record, &record); refused(err, http.StatusConflict) {
		return made, fmt.Errorf("there is a login %s already; revoke it first, or choose another name", name)
	} else if err != nil {
		return made, fmt.Errorf("store the login: %w", err)
	}
	made = NewLogin{LoginInfo: loginInfo(l, record), Token: token}
	if err = a.awaitLogin(ctx, made); err == nil {
		err = a.grant(ctx, l, record, &made)
	}
	if err != nil {
		return NewLogin{}, errors.Join(err, a.RevokeLogin(context.WithoutCancel(ctx), name))
	}
	return made, nil
}

func (a *Admin) awaitLogin(ctx context.Context, l NewLogin) error {
	bearer := newClient(a.api.servers, a.ca, nil)
	bearer.bearer = l.Token
	ctx, cancel := context.WithTimeoutCause(ctx, answerTime, errors.New("the API server does not accept the new login"))
	defer cancel()
	return until(ctx, func() (bool, error) {
		err := bearer.call(ctx, http.MethodGet, "/version", nil, nil)
		if !refused(err, http.StatusUnauthorized) {
			return true, err
		} else if err.Error() != login.Unknown {
			return true, errors.New("an older kelp runs the cluster, and has no logins; restart it with kelp down and kelp up")
		}
		return time.Now().After(l.Expires), nil
	})
}

// grant makes the bindings, which go with the record.
func (a *Admin) grant(ctx context.Context, l login.Login, record object, made *NewLogin) error {
	type fields = map[string]any
	binding := fields{
		"metadata": fields{"name": l.User(), "labels": record.Metadata.Labels, "ownerReferences": []fields{
			{"apiVersion": rbacGroup + "/v1", "kind": "ClusterRole", "name": record.Metadata.Name, "uid": record.Metadata.UID},
		}},
		"roleRef":  fields{"apiGroup": rbacGroup, "kind": "ClusterRole", "name": made.Role},
		"subjects": []fields{{"apiGroup": rbacGroup, "kind": "User", "name": l.User()}},
	}
	if made.Role != "" && len(made.Namespaces) == 0 {
		return a.api.call(ctx, http.MethodPost, rbacPath+"/clusterrolebindings", binding, nil)
	}
	for _, name := range made.Namespaces {
		var found object
		err := a.api.call(ctx, http.MethodGet, namespacesPath+"/"+url.PathEscape(name), nil, &found)
		if refused(err, http.StatusNotFound) {
			// A privileged pod could read the cluster's keys, and so outlast the login.
			err = a.api.call(ctx, http.MethodPost, namespacesPath, newObject(name, map[string]string{PodSecurityLabel: "baseline"}, nil), nil)
			made.Made = append(made.Made, name)
		} else if level := found.Metadata.Labels[PodSecurityLabel]; level != "baseline" && level != "restricted" {
			made.Unguarded = append(made.Unguarded, name)
		}
		if err == nil {
			err = a.api.call(ctx, http.MethodPost, rbacPath+"/namespaces/"+url.PathEscape(name)+"/rolebindings", binding, nil)
		}
		if err != nil {
			return fmt.Errorf("give the role in the namespace %s: %w", name, err)
		}
	}
	return nil
}

func loginInfo(l login.Login, record object) LoginInfo {
	notes := record.Metadata.Annotations
	return LoginInfo{Name: l.Name, User: l.User(), Groups: l.UserGroups(), Created: record.Metadata.CreationTimestamp, Expires: l.Expires, Rights: Rights{
		Role:       untrusted.Text(notes[login.RoleAnnotation]),
		Namespaces: strings.FieldsFunc(untrusted.Text(notes[login.NamespacesAnnotation]), func(r rune) bool { return r == ',' }),
	}}
}

// Logins lists the logins that work, by name. ca is as for CreateLogin.
func (a *Admin) Logins(ctx context.Context, ca []byte) ([]LoginInfo, error) {
	// No selector, since a record works without its label too.
	var records struct{ Items []object }
	err := a.api.call(ctx, http.MethodGet, rolesPath, nil, &records)
	logins := []LoginInfo{}
	for _, record := range records.Items {
		l, ok := login.FromRecord(record.Metadata.Name, record.Metadata.Annotations)
		if ok && l.Valid(time.Now(), ca) && record.Metadata.DeletionTimestamp.IsZero() {
			logins = append(logins, loginInfo(l, record))
		}
	}
	return logins, err
}

// RevokeLogin deletes a login's record. The name must pass login.CheckName.
func (a *Admin) RevokeLogin(ctx context.Context, name string) error {
	err := a.api.call(ctx, http.MethodDelete, rolesPath+"/"+login.Prefix+name, nil, nil)
	if refused(err, http.StatusNotFound) {
		return fmt.Errorf("there is no login %s; kelp login list shows those there are", name)
	}
	return err
}
