global:
  scrape_interval: 15s

# A node is found at its kubelet's address, and its name is the label "instance".
scrape_configs:
  - <<: &nodes
      scheme: https
      tls_config: {ca_file: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt}
      authorization: {credentials_file: /var/run/secrets/kubernetes.io/serviceaccount/token}
      kubernetes_sd_configs: [{role: node}]
    job_name: kubelet # and kube-proxy

  - <<: *nodes
    job_name: cadvisor
    metrics_path: /metrics/cadvisor

  - <<: *nodes
    job_name: resource
    metrics_path: /metrics/resource

  - <<: *nodes
    job_name: probes
    metrics_path: /metrics/probes

  - <<: *nodes
    job_name: containerd
    metrics_path: /metrics/containerd
    relabel_configs:
      - &node-api {source_labels: [__meta_kubernetes_node_address_InternalIP], target_label: __address__, replacement: "$1:10247"}

  - <<: *nodes
    job_name: coredns
    metrics_path: /metrics/coredns
    relabel_configs: [*node-api]

  - <<: *nodes
    job_name: etcd
    metrics_path: /metrics/etcd
    relabel_configs:
      - &control-plane {source_labels: [__meta_kubernetes_node_labelpresent_node_role_kubernetes_io_control_plane], regex: "true", action: keep}
      - *node-api

  - <<: *nodes
    job_name: apiserver # and the controller manager and the scheduler
    relabel_configs:
      - *control-plane
      - {source_labels: [__meta_kubernetes_node_address_InternalIP], target_label: __address__, replacement: "$1:6443"}
