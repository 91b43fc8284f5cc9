package state

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"kelp/internal/sys/version"
)

func TestKubernetesGoesForwardOneMinorVersionAtATime(t *testing.T) {
	for _, c := range []struct {
		stored, own  string
		controlPlane bool
		want         string
	}{
		{"v1.38.4", "v1.38.0", true, "<nil>"},
		{"v1.38.4", "v1.39.0", true, "<nil>"},
		{"v1.38.4", "v1.40.0", true, "a kelp that has v1.39"},
		{"v1.38.4", "v1.40.0", false, "<nil>"},
		{"v1.38.0", "v1.37.9", true, "no way back"},
		{"v1.38.0", "v1.37.9", false, "no way back"},
		{"", "v1.38.0", true, "<nil>"},
		{"", "v1.39.0", true, "a kelp that has v1.38"},
		{"v2.0.0", "v1.38.0", true, "no version"},
	} {
		if got := fmt.Sprint(CheckKubernetes(c.stored, c.own, c.controlPlane)); !strings.Contains(got, c.want) {
			t.Errorf("%+v: %s", c, got)
		}
	}
}

// The first release reads no version from a record, so only a format that it does
// not know keeps it from a cluster of a later Kubernetes.
func TestTheFirstReleaseOpensNoLaterKubernetes(t *testing.T) {
	modules, err := os.ReadFile("../../../go.mod")
	if err != nil {
		t.Fatal(err)
	}
	_, own, _ := strings.Cut(string(modules), "\tk8s.io/kubernetes ")
	c, r := Cluster{Home: Home(t.TempDir()), Name: "kelp"}, &Record{Kubernetes: strings.Fields(own)[0]}
	if err := os.MkdirAll(c.Dir(), 0o700); err != nil {
		t.Fatal(err)
	}
	if err := c.Save(r); err != nil {
		t.Fatal(err)
	}
	if version.Minor(r.Kubernetes) != version.Minor(firstKubernetes) && r.Format <= 2 {
		t.Errorf("a record of Kubernetes %s is saved in format %d; it needs a new format", r.Kubernetes, r.Format)
	}
}
