package kubelet

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

func TestPlanShares(t *testing.T) {
	const volumes = `
volumes: [{name: e, emptyDir: {}}, {name: own, persistentVolumeClaim: {claimName: own}}, {name: again, persistentVolumeClaim: {claimName: own}},
  {name: many, persistentVolumeClaim: {claimName: many}}, {name: c, configMap: {}}, {name: kube-api-access-x, projected: {}}]`
	two := func(a, b string) string {
		return fmt.Sprintf("containers: [{name: a, volumeMounts: [{mountPath: /v, %s}]}, {name: b, volumeMounts: [{mountPath: /v/, %s}]}]", a, b)
	}
	const first = "containers: [{name: b, volumeMounts: [{mountPath: /v, name: e}]}]\ninitContainers: [{name: a, volumeMounts: [{mountPath: /v, name: e}]"
	for spec, want := range map[string]string{
		two("name: e", "name: e, readOnly: true"):                       "scratch [{a /v} {b /v}]",
		two("name: own", "name: again"):                                 "claim [{a /v} {b /v}]",
		two("name: own, subPath: x", "name: own, subPath: x/"):          "claim [{a /v} {b /v}]",
		two("name: own, subPath: x", "name: own, subPath: xy"):          "",
		two("name: own, readOnly: true", "name: own, readOnly: true"):   "",
		two("name: own", "name: own, subPath: x"):                       "the claim /own",
		two("name: e, subPathExpr: $(X)", "name: e, subPathExpr: $(X)"): "the volume e",
		two("name: e", "name: e, mountPropagation: HostToContainer"):    "the volume e",
		two("name: many", "name: many"):                                 "the claim /many",
		two("name: many", "name: many, readOnly: true"):                 "",
		two("name: c", "name: c, subPath: key"):                         "mirror [{a /v}]",
		two("name: kube-api-access-x", "name: kube-api-access-x"):       "",
		first + "}]":                        "",
		first + ", restartPolicy: Always}]": "scratch [{a /v} {b /v}]",
	} {
		var pod corev1.Pod
		if err := yaml.UnmarshalStrict([]byte(spec+volumes), &pod.Spec); err != nil {
			t.Fatal(err)
		}
		shares, got := planShares(&pod, func(v corev1.Volume) bool { return v.Name == "own" })
		for _, share := range shares {
			got = append(got, fmt.Sprintf("%s %v", share.Kind, share.Mounts))
		}
		if strings.Join(got, "; ") != want {
			t.Errorf("%s\ngot %q, want %q", spec, got, want)
		}
	}
}
