apiVersion: infrastructure.cluster.x-k8s.io/v1
kind: ManualCluster
metadata: {name: first}
spec:
  controlPlaneEndpoint: {host: first.example, port: 6443}
status:
  initialization: {provisioned: true}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {name: first}
spec:
  infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: ManualCluster, name: first}
