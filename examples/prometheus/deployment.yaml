apiVersion: apps/v1
kind: Deployment
metadata: {name: prometheus}
spec:
  selector:
    matchLabels: {app: prometheus}
  template:
    metadata:
      labels: {app: prometheus}
    spec:
      serviceAccountName: prometheus
      securityContext: {runAsUser: 65534, runAsGroup: 65534}
      containers:
        - name: prometheus
          image: quay.io/prometheus/prometheus:v3.5.0
          # It asks for no password, so only kubectl port-forward may reach it.
          args: [--config.file=/config/prometheus.yml, --storage.tsdb.path=/data, --web.listen-address=127.0.0.1:9090]
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: data, mountPath: /data}
      volumes:
        - {name: config, configMap: {name: prometheus}}
        - {name: data, emptyDir: {}}
