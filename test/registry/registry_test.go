package registry

import (
	"strings"
	"testing"

	"kelp/test/images"
	"kelp/test/testhost"
)

// The end-to-end tests take a failed pull as proof that kelp lacked the
// authority or the password, so the endpoints must really ask for them.
func TestEndpoints(t *testing.T) {
	n, hosts := testhost.Start(t, "client")
	r, err := Start(t.Context(), n)
	if err != nil {
		t.Fatal(err)
	}
	if err := r.Push(t.Context(), images.Toolbox); err != nil {
		t.Fatal(err)
	}
	if err := hosts[0].WriteFile("/tmp/certs/ca.crt", r.CA, 0o644); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct{ registry, flags, wantError string }{
		{r.Plain, "--tls-verify=false", ""},
		{r.TLS, "--cert-dir=/tmp/certs", ""},
		{r.TLS, "", "unknown authority"},
		{r.Private, "--cert-dir=/tmp/certs", "unauthorized"},
		{r.Private, "--cert-dir=/tmp/certs --creds=" + Username + ":" + r.Password, ""},
	} {
		args := append(strings.Fields("inspect "+c.flags), "docker://"+c.registry+"/"+images.Toolbox.Name)
		_, err := hosts[0].Root().Run(t.Context(), "skopeo", args...)
		if (err == nil) != (c.wantError == "") || err != nil && !strings.Contains(err.Error(), c.wantError) {
			t.Errorf("%v: got %v, want error %q", args, err, c.wantError)
		}
	}
}
