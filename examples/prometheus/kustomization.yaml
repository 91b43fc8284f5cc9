namespace: monitoring
resources: [rbac.yaml, deployment.yaml]
configMapGenerator:
  - name: prometheus
    files: [prometheus.yml]
