# Keeps a DaemonSet off kelp's nodes. It replaces the DaemonSet's required node affinity.
#   kubectl -n NAMESPACE patch daemonset NAME --patch-file keep-off.yaml
spec:
  template:
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - {key: kubernetes.io/os, operator: In, values: [linux]}
              - {key: kelp/rootless, operator: DoesNotExist}
