#!/bin/sh
# Installs what build.sh left in the folder $1 on the running kelp cluster.
set -eu
[ $# = 1 ] || { echo "usage: $0 FOLDER" >&2; exit 2; }
cd "$1"
kelp image load image.tar

# One certificate for the webhooks stands in for cert-manager.
[ -e tls.crt ] || openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 3650 -keyout tls.key -out tls.crt \
	-subj /CN=cluster-api -addext subjectAltName=DNS:capi-webhook-service.capi-system.svc
cat >kustomization.yaml <<'END'
resources: [config/default]
images: [{name: gcr.io/k8s-staging-cluster-api/cluster-api-controller, newName: localhost/cluster-api, newTag: "1"}]
secretGenerator:
- {name: capi-webhook-service-cert, namespace: capi-system, type: kubernetes.io/tls, files: [tls.crt, tls.key]}
patches:
- target: {group: cert-manager.io}
  patch: "{$patch: delete, apiVersion: cert-manager.io/v1, kind: Any, metadata: {name: any}}"
- target: {kind: Deployment}
  patch: "- {op: replace, path: /spec/template/spec/containers/0/imagePullPolicy, value: Never}"
END
kelp kubectl kustomize . >upstream.yaml

# As clusterctl would, give each variable its default. Then make each webhook
# trust the certificate; the services at other depths are in schemas.
sed -E -e 's/\$\{[A-Z_]+:=([^}]*)\}/\1/g' \
	-e "s#^( {4}| {8})service:\$#\1caBundle: $(base64 -w0 tls.crt)\n&#" upstream.yaml |
	kelp kubectl apply --server-side --force-conflicts -f -
kelp kubectl rollout status --namespace capi-system --timeout 5m deployment/capi-controller-manager
