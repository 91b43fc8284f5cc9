# kelp.sbatch sets completions and parallelism to the number of nodes.
apiVersion: batch/v1
kind: Job
metadata: {name: hello}
spec:
  completionMode: Indexed
  backoffLimit: 0
  template:
    metadata:
      labels: {app: hello}
    spec:
      restartPolicy: Never
      # One pod on each node.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector: {matchLabels: {app: hello}}
      containers:
        - name: main
          image: docker.io/library/busybox:1.37
          command: [sh, -c, 'echo "rank $JOB_COMPLETION_INDEX on $NODE"']
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
