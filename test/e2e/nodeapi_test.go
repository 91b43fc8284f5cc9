//go:build e2e

package e2e

import (
	"slices"
	"testing"

	"kelp/test/images"
)

// askNode is a script for a node's own kubectl, which has $1 as its kubeconfig
// and speaks to the node API at $2 in place of the API server.
const askNode = `ask() { kelp shell -- kelp-kube kubectl --kubeconfig "$1" --server "https://$2:10247" --certificate-authority /var/lib/kelp/pki/ca.crt "${@:3}"; }
`

func (s terminal) internalIP(node string) string {
	s.t.Helper()
	return s.run(`kubectl get node "$1" -o 'jsonpath={.status.addresses[0].address}'`, node)
}

func TestNodeMetricsNeedTheRightToTheKubelets(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.run(`kubectl create serviceaccount reader
		kubectl create clusterrole $NAMESPACE --verb get --resource nodes/metrics
		kubectl create clusterrolebinding $NAMESPACE --clusterrole $NAMESPACE --serviceaccount $NAMESPACE:reader`)
	t.Cleanup(func() { s.try("kubectl delete clusterrole,clusterrolebinding $NAMESPACE") })
	s = s.with("IP="+s.internalIP("kelp"), "READER="+s.run("kubectl create token reader"), "OTHER="+s.run("kubectl create token default"))
	get := askNode + `get() { ask /dev/null $IP --token "$1" get --raw "$2"; }; `

	for component, want := range map[string]string{
		"etcd":       "etcd_server_has_leader 1",
		"containerd": `grpc_service="runtime.v1.RuntimeService"`,
		"coredns":    "coredns_dns_requests_total{",
	} {
		s.eventually(get+"get $READER /metrics/"+component, want)
		s.fails(get+"get $OTHER /metrics/"+component, "Forbidden")
		s.fails(get+"get wrong /metrics/"+component, "logged in")
	}
	s.equals(get+"get $READER /metrics/coredns | sed -E 's/^(# [A-Z]+ )?coredns_.*/its own/' | sort -u", "its own")
	s.fails(get+"get $READER /images", "Forbidden")
}

func TestALoadedImageRunsThoughTheKubeletHasPulledItToo(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	im := images.Toolbox
	im.Name, im.Layers = "twice:1", append(slices.Clip(im.Layers), images.Layer{Files: []images.File{{Path: "/twice"}}})
	check(t, reg.Push(t.Context(), im))
	archive, err := im.Archive(t.Context(), images.OCIArchive, "localhost/twice:1")
	check(t, err)
	check(t, s.CopyFile(archive, "twice.tar"))

	s.startPod("pulled", "registry.test/twice:1")
	s.run("kelp image load twice.tar; kubectl run loaded --image localhost/twice:1 --image-pull-policy Never")
	s.await("--for=condition=Ready pod/loaded")
}
