# An MPI job with one pod on each node. kelp.sbatch sets the Job's completions and
# parallelism, and the annotation slurm/nodes, to the number of nodes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: mpi-work}
spec:
  storageClassName: shared
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 1Gi}}
---
# It gives the pods the names mpi-0.mpi, mpi-1.mpi and so on.
apiVersion: v1
kind: Service
metadata: {name: mpi}
spec: {clusterIP: None, selector: {app: mpi}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: mpi}
data:
  # Each run adds its throws to those of the earlier runs, which are in the claim.
  pi.py: |
    import json, os, pathlib, random
    from mpi4py import MPI

    world, throws = MPI.COMM_WORLD, 2_000_000
    hits = world.allreduce(sum(random.random() ** 2 + random.random() ** 2 < 1 for _ in range(throws)))
    nodes = world.gather(pathlib.Path("/run/node").read_text())
    if world.rank == 0:
        saved = pathlib.Path("/work/runs.json")
        runs = json.loads(saved.read_text()) if saved.exists() else []
        runs.append({"hits": hits, "throws": throws * world.size})
        saved.with_suffix(".new").write_text(json.dumps(runs))
        os.replace(saved.with_suffix(".new"), saved)
        pi = 4 * sum(run["hits"] for run in runs) / sum(run["throws"] for run in runs)
        print(f"run {len(runs)}: {world.size} ranks on {len(set(nodes))} nodes, pi is {pi:.4f}")
  # The first pod runs its arguments with mpirun. The others serve SSH until it has finished.
  launch.sh: |
    set -eu
    echo "$NODE" >/run/node
    # All pods use one key, which the quickest of them leaves in the claim.
    if [ ! -d /work/ssh ]; then
      new=$(mktemp -d -p /work)
      ssh-keygen -q -t ed25519 -N '' -f "$new/key"
      mv -T "$new" /work/ssh 2>/dev/null || rm -r "$new"
    fi
    mkdir -p /run/sshd /root/.ssh
    install -m 600 /work/ssh/key /root/.ssh/id_ed25519
    cp /work/ssh/key.pub /root/.ssh/authorized_keys
    echo "* $(cat /work/ssh/key.pub)" >/root/.ssh/known_hosts

    if [ "$JOB_COMPLETION_INDEX" != 0 ]; then
      trap 'exit 0' USR1
      trap 'exit 143' TERM
      /usr/sbin/sshd -D -e -f /dev/null -h /root/.ssh/id_ed25519 -o LogLevel=ERROR &
      wait $!
      exit 1
    fi

    others=$(seq -f 'mpi-%g.mpi' 1 $((NODES - 1)))
    for pod in $others; do
      tries=0
      until answer=$(ssh -o BatchMode=yes -o ConnectTimeout=5 "$pod" true 2>&1); do
        [ $((tries += 1)) -lt 300 ] || { echo "$pod: $answer"; exit 1; }
        sleep 1
      done
    done
    printf '%s slots=1\n' localhost $others >/run/hostfile
    mpirun --allow-run-as-root --hostfile /run/hostfile --bind-to none --mca orte_keep_fqdn_hostnames 1 "$@"
    for pod in $others; do
      ssh "$pod" kill -USR1 1 2>/dev/null || true # The pod may end before it has answered.
    done
---
apiVersion: batch/v1
kind: Job
metadata: {name: mpi}
spec:
  completionMode: Indexed
  backoffLimit: 0
  template:
    metadata:
      labels: {app: mpi}
      annotations: {kelp/direct-sockets: "true"}
    spec:
      subdomain: mpi
      restartPolicy: Never
      # One pod on each node.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector: {matchLabels: {app: mpi}}
      containers:
        - name: main
          image: localhost/mpi:1
          command: [sh, /mpi/launch.sh, python3, /mpi/pi.py]
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODES, valueFrom: {fieldRef: {fieldPath: "metadata.annotations['slurm/nodes']"}}}
          volumeMounts:
            - {name: program, mountPath: /mpi}
            - {name: work, mountPath: /work}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: program, configMap: {name: mpi}}
        - {name: work, persistentVolumeClaim: {claimName: mpi-work}}
        - {name: shm, emptyDir: {medium: Memory}}
