//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"kelp/test/images"
	"kelp/test/testhost"
)

// alsoOn logs the user in to a new host that shares their home.
func (s terminal) alsoOn(h *testhost.Host) terminal {
	s.t.Helper()
	user, err := h.Admit(s.User)
	check(s.t, err)
	return terminal{user, s.t}
}

func manyClaim(name, more string) string {
	return fmt.Sprintf("apiVersion: v1\nkind: PersistentVolumeClaim\nmetadata: {name: %s}\nspec: {accessModes: [ReadWriteMany], resources: {requests: {storage: 1Gi}}, %s}", name, more)
}

// startWithClaim starts a pod on a node, with a claim at /data.
func (s terminal) startWithClaim(pod, node, claim string) {
	s.t.Helper()
	s.startPodSpec(pod, fmt.Sprintf(`nodeSelector: {kubernetes.io/hostname: %s}
terminationGracePeriodSeconds: 1
volumes: [{name: data, persistentVolumeClaim: {claimName: %s}}]
containers: [{name: main, image: registry.test/toolbox:1, volumeMounts: [{name: data, mountPath: /data}]}]`, node, claim))
}

func TestClaimsAreSharedOrSaySo(t *testing.T) {
	t.Parallel()
	s := newFirstHost(t, clusterSpec{})
	s.apply(manyClaim("plain", ""))
	s.startWithClaim("only", "kelp", "plain")
	s.awaitEvent("plain", "NotShared", "storage.sharedFolder")

	s.run("kelp down --now")
	shared := clusterSpec{config: "storage: {sharedFolder: site}\n"}
	shared.configure(s)
	s.fails("kelp up --config kelp.yaml", "storage.sharedFolder", "no such file")
	s.run("mkdir site")
	shared.up(s)
	s.apply(manyClaim("named", "storageClassName: shared"))
	for pod, more := range map[string]string{
		"user": "securityContext: {runAsUser: 1000, fsGroup: 2000}", "isolated": "hostUsers: false", "gvisor": "runtimeClassName: gvisor",
	} {
		s.createPod(pod, more+`
restartPolicy: Never
volumes: [{name: data, persistentVolumeClaim: {claimName: named}}]
containers: [{name: main, image: registry.test/toolbox:1, command: [touch, /data/`+pod+`], volumeMounts: [{name: data, mountPath: /data}]}]`)
	}
	s.await("--for=jsonpath={.status.phase}=Succeeded pod/user pod/isolated pod/gvisor")
	s.equals("ls site/kelp-volumes/volumes/* | xargs", "gvisor isolated user")

	// A copy of the cluster must not delete what the original still uses.
	s.run(fmt.Sprintf("kelp snapshot save --volumes=false --images=false copy.kelp; kelp down --now; kelp snapshot restore --name copy --timeout %v copy.kelp", patience))
	s.equals(`kelp kubectl --name copy get pv -o jsonpath='{.items[?(@.spec.claimRef.name=="named")].spec.persistentVolumeReclaimPolicy}'`, "Retain")
}

func TestNextJobHasOtherHosts(t *testing.T) {
	t.Parallel()
	// The home is on the first host's disk, so that one must end last.
	a := newFirstHost(t, clusterSpec{user: testhost.UserOptions{SubIDs: testhost.NoSubIDs}, config: "storage: {sharedFolder: .}\n"})
	b, c := a.alsoOn(newHost(t)), a.alsoOn(newHost(t))
	b.reportOnFailure()
	const nodes = "kelp kubectl get nodes -o jsonpath={..metadata.name}"
	const absent = `kelp kubectl get nodes -o json | jq -r '.items[] | select(any(.spec.taints[]?; .key == "kelp/absent")).metadata.name' | xargs`

	c.step("a login node reaches the cluster", func(c terminal) {
		c.equals(nodes, "kelp")
		c.equals("kelp kubeconfig >login.kubeconfig; kubectl --kubeconfig login.kubeconfig get nodes -o name", "node/kelp")
		a.in(c.t).run("kelp kubeconfig --advertised | cmp - login.kubeconfig")
		c.fails("kelp join --cluster nothing", `"nothing" does not exist`)
	})
	joining := b.start(joinCommand() + " --config kelp.yaml")
	c.run(joinCommand() + " --config kelp.yaml")
	if code := joining.wait(); code != 0 {
		t.Fatalf("exit %d: %s", code, joining.output())
	}

	a.step("claims for many nodes are shared", func(a terminal) {
		a.apply(manyClaim("plain", "") + "\n---\n" + manyClaim("named", "storageClassName: shared"))
		a.startWithClaim("writer", b.Host.Name, "plain")
		a.startWithClaim("reader", c.Host.Name, "plain")
		a.equals("kubectl exec writer -- sh -c 'echo kept >/data/file'; kubectl exec reader -- cat /data/file", "kept")
		a.equals("stat -c %a kelp-volumes/volumes; ls kelp-volumes/volumes | wc -l", "700\n2")
		a.run("kubectl delete pvc named")
		a.eventually("[ $(ls kelp-volumes/volumes | wc -l) = 1 ]")
	})
	a.step("the nodes keep one copy of an image's layers", func(a terminal) {
		a.saveImage(images.OCIArchive, "localhost/big:1", "big.tar")
		a.run("kelp image load big.tar")
		a.equals("find "+stateDir+" -name data -prune -o -name $(tar -tvf big.tar | sort -nk3 | tail -n 1 | sed 's|.*/||') -printf '%i\\n' | uniq -c | awk '{ print NR, ($1 >= 3) }'", "1 1")
	})
	a.step("a node that is not there gets no pod, and holds up no load", func(a terminal) {
		c.in(a.t).run("kelp down")
		a.equals(absent, c.Host.Name)
		a.killEverything()
		b.in(a.t).killEverything()
		a.run(upCommand + "; kubectl create deployment spread --image registry.test/toolbox:1 --replicas 4")
		a.awaitRollout("deployment/spread")
		a.equals("kubectl get pods -l app=spread -o jsonpath={..nodeName}; kubectl delete deployment spread --wait=false >&2", "kelp kelp kelp kelp")
		a.saveImage(images.OCIArchive, "localhost/late:1", "late.tar")
		a.prints("kelp image load late.tar 2>&1", c.Host.Name, "catches up when it is back")
		a.killEverything()
	})
	b.step("a worker's host starts the cluster", func(b terminal) {
		// The first start there saves the new address, and then fails.
		b.fails(`echo '{apiVersion: kelp/v1, apiServer: {flags: {no-such-flag: "1"}}}' | `+upCommand+" --config - --advertise-address "+b.Host.IPv4.String(), "no-such-flag")
		b.prints(upCommand+" --config kelp.yaml --advertise-address "+b.Host.IPv4.String()+" 2>&1", `Cluster "kelp" is up`, "stopped workers are removed")
		b.equals(nodes, "kelp")
		c := c.in(b.t)
		c.run(upCommand)
		c.equals(nodes, c.Host.Name+" kelp")
		c.equals(absent, "")
		c.prints("kelp image list", "localhost/late:1")
		b.startWithClaim("next", c.Host.Name, "plain")
		b.equals("kubectl exec next -- cat /data/file", "kept")
		c.run("kelp down --now")
		b.run("kelp down --now")
	})
	a.step("it starts at any address, and one command removes all", func(a terminal) {
		a.prints(upCommand+" 2>&1", "so the node uses "+a.Host.IPv4.String())
		c.in(a.t).equals(nodes, "kelp")
		a.prints("kelp delete --yes 2>&1", "shared volumes in")
		a.equals("ls "+stateDir+"/clusters; cat kelp-volumes/volumes/*/file", "kept")
	})
}
