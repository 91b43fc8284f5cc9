# PostgreSQL with a sidecar and a backup job, Redis and nginx, under Pod Security
# "restricted" and default-deny policies. The test fills in each $NAME.
apiVersion: v1
kind: Namespace
metadata: {name: $MODE, labels: {pod-security.kubernetes.io/enforce: restricted}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: deny, namespace: $MODE}
spec: {podSelector: {}, policyTypes: [Ingress, Egress]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: out, namespace: $MODE}
spec:
  podSelector: {matchExpressions: [{key: app, operator: In, values: [backup, web]}]}
  policyTypes: [Egress]
  egress:
  - to: [{podSelector: {}}]
  - to: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}, podSelector: {matchLabels: {k8s-app: kube-dns}}}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: backup-to-pg, namespace: $MODE}
spec:
  podSelector: {matchLabels: {app: pg}}
  ingress: [{from: [{podSelector: {matchLabels: {app: backup}}}], ports: [{port: 5432}]}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: web-to-redis, namespace: $MODE}
spec:
  podSelector: {matchLabels: {app: redis}}
  ingress: [{from: [{podSelector: {matchLabels: {app: web}}}], ports: [{port: 6379}]}]
---
{apiVersion: v1, kind: Service, metadata: {name: pg, namespace: $MODE}, spec: {selector: {app: pg}, ports: [{port: 5432}]}}
---
{apiVersion: v1, kind: Service, metadata: {name: redis, namespace: $MODE}, spec: {selector: {app: redis}, ports: [{port: 6379}]}}
---
{apiVersion: v1, kind: Secret, metadata: {name: pg, namespace: $MODE}, stringData: {password: sesame}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: pg, namespace: $MODE}
spec:
  selector: {matchLabels: {app: pg}}
  volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}]
  template:
    metadata: {labels: {app: pg}, annotations: {$ANNOTATIONS}}
    spec: {$ISOLATION $RESTRICTED_POD,
      volumes: [{name: sockets, emptyDir: {}}],
      containers: [
        {name: pg, image: registry.test/postgres:1, $RESTRICTED,
          env: [{name: PGDATA, value: /data/pg}, {name: POSTGRES_PASSWORD, valueFrom: {secretKeyRef: {name: pg, key: password}}}],
          readinessProbe: {exec: {command: [pg_isready, -h, 127.0.0.1]}, periodSeconds: 2, timeoutSeconds: 30},
          volumeMounts: &mounts [{name: data, mountPath: /data}, {name: sockets, mountPath: /var/run/postgresql}]},
        {name: sidecar, image: registry.test/postgres:1, $RESTRICTED, command: [sh, -c, "trap exit INT TERM; sleep 86400 & wait"], volumeMounts: *mounts}]}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: backups, namespace: $MODE}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: backup, namespace: $MODE}
spec:
  schedule: "@daily"
  suspend: true
  jobTemplate:
    spec:
      template:
        metadata: {labels: {app: backup}, annotations: {$ANNOTATIONS}}
        spec: {$ISOLATION $RESTRICTED_POD, restartPolicy: OnFailure,
          volumes: [{name: data, persistentVolumeClaim: {claimName: data-pg-0, readOnly: true}}, {name: backups, persistentVolumeClaim: {claimName: backups}}],
          containers: [{name: backup, image: registry.test/postgres:1, $RESTRICTED,
            env: [{name: PGPASSWORD, valueFrom: {secretKeyRef: {name: pg, key: password}}}],
            command: [sh, -ec, "until pg_isready -qh pg; do sleep 1; done; cp /data/pg/pg_hba.conf /backups/;
              /usr/lib/postgresql/*/bin/pg_dump -h pg -U postgres -f /backups/$HOSTNAME.sql; grep -c ^row /backups/$HOSTNAME.sql; ls /backups/*.sql | wc -l"],
            volumeMounts: [{name: data, mountPath: /data}, {name: backups, mountPath: /backups}]}]}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: redis, namespace: $MODE}
spec:
  selector: {matchLabels: {app: redis}}
  volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}]
  template:
    metadata: {labels: {app: redis}, annotations: {$ANNOTATIONS}}
    spec: {$ISOLATION $RESTRICTED_POD,
      containers: [{name: redis, image: registry.test/redis:1, $RESTRICTED,
        command: [redis-server, --dir, /data, --appendonly, "yes", --appendfsync, always, --protected-mode, "no"],
        readinessProbe: {tcpSocket: {port: 6379}, periodSeconds: 1}, volumeMounts: [{name: data, mountPath: /data}]}]}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: web, namespace: $MODE}
data:
  index.html: served by nginx
  nginx.conf: |
    daemon off; pid /tmp/pid; error_log stderr; events {}
    http {
      access_log /dev/stdout;
      client_body_temp_path /tmp/a; proxy_temp_path /tmp/b; fastcgi_temp_path /tmp/c; uwsgi_temp_path /tmp/d; scgi_temp_path /tmp/e;
      server { listen 8080; root /site; }
    }
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: web, namespace: $MODE}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}, annotations: {$ANNOTATIONS}}
    spec: {$ISOLATION securityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, seccompProfile: {type: RuntimeDefault}},
      volumes: [{name: site, configMap: {name: web}}],
      containers: [
        {name: nginx, image: registry.test/nginx:1, $RESTRICTED, command: [nginx, -e, stderr, -c, /site/nginx.conf],
          readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1}, volumeMounts: [{name: site, mountPath: /site}]},
        {name: client, image: registry.test/toolbox:1, $RESTRICTED}]}
