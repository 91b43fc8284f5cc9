# A whole cluster in a pod that is not privileged. Its node needs one block of
# IDs from the outer cluster, whose user so needs 131072 subordinate IDs or more.
#
#   podman save kelp-node:1 | kelp image load -
#   kelp kubectl apply -f examples/nested/pod.yaml
#   kelp kubectl exec inner -- kelp kubectl get nodes
apiVersion: v1
kind: Pod
metadata:
  name: inner
spec:
  hostUsers: false
  automountServiceAccountToken: false
  enableServiceLinks: false
  containers:
  - name: node
    image: localhost/kelp-node:1
    securityContext:
      # The kernel mounts a new /proc only where no part of the old is masked.
      procMount: Unmasked
    readinessProbe:
      exec:
        command: [kelp, kubectl, wait, --for=condition=Ready, node/kelp]
      periodSeconds: 5
      timeoutSeconds: 40
    volumeMounts:
    - {name: state, mountPath: /state}
  volumes:
  - name: state
    emptyDir: {}
