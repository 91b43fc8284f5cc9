# What a kelp node reads beyond a kubelet's rights. Bind it to each node's user:
#   kubectl create clusterrolebinding kelp-NAME --clusterrole kelp:rootless-node --user system:node:NAME
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kelp:rootless-node
rules:
# For Flannel and kube-proxy. The node does not join without these.
- {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
- {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list, watch]}
# To find Flannel's range and port.
- {apiGroups: [""], resources: [configmaps], resourceNames: [kube-flannel-cfg], verbs: [get]}
# To enforce NetworkPolicy. This shows the node's owner every pod's spec.
- {apiGroups: [""], resources: [pods, namespaces], verbs: [list, watch]}
- {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
