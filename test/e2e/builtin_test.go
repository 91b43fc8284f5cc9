//go:build e2e

package e2e

import "testing"

// kelp builds these documents on demand, where upstream does before it serves.
func TestOpenAPI(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.prints("kubectl explain pod.spec.hostUsers", "user namespace")
	s.prints("kubectl explain deployment.spec.replicas --output plaintext-openapiv2", "desired pods")
	s.prints("kubectl get --raw /openapi/v3 | jq -r '.paths | keys[]'", "api/v1\n", "apis/apps/v1\n", "apis/apiextensions.k8s.io/v1\n", "version")
	s.equals(`kubectl get --raw /openapi/v3/apis/batch/v1 | jq '.paths | keys | all(startswith("/apis/batch/v1/")) and length > 5'`, "true")
}

// kelp creates these in place of upstream's hooks.
func TestBuiltInObjects(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.prints("kubectl get --raw '/readyz?verbose'", "[+]poststarthook/rbac/bootstrap-roles ok", "[+]poststarthook/scheduling/bootstrap-system-priority-classes ok")
	s.run("kubectl get priorityclass/system-node-critical priorityclass/system-cluster-critical clusterrole/view clusterrolebinding/system:controller:job-controller")
	s.run("kubectl get --namespace kube-public role/system:controller:bootstrap-signer rolebinding/system:controller:bootstrap-signer")
}

// kelp starts the controller that checks them only for the first policy.
func TestAdmissionPoliciesAreTypeChecked(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.apply(`apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: misspelt}
spec:
  matchConstraints: {resourceRules: [{apiGroups: [apps], apiVersions: [v1], operations: [CREATE], resources: [deployments]}]}
  validations: [{expression: object.spec.replicaz > 1}]
`)
	s.eventually("kubectl get validatingadmissionpolicy misspelt -o jsonpath={.status.typeChecking}", "undefined field 'replicaz'")
	s.run("kubectl delete validatingadmissionpolicy misspelt")
}
