#!/bin/bash
# Runs an ordinary cluster of one node from upstream's own commands in ~/bin,
# set up as kubeadm and Flannel's manifest would. It runs in a user namespace, so
# that it cannot change the machine's cgroups or sysctls, and waits until it is
# given the host's eth0.
# Usage: ordinary.sh ADDRESS/BITS ROUTER SANDBOX-IMAGE
set -euo pipefail
if [ $$ != 1 ]; then
	echo $$ >pid
	exec unshare --map-root-user --map-auto --net --mount --cgroup --uts --ipc --pid --fork --kill-child --mount-proc "$0" "$@"
fi
address=${1%/*} router=$2 sandbox=$3 registry=${3%%/*}
export PATH=$PATH:/usr/sbin
until_true() { until "$@" >/dev/null 2>&1; do sleep 0.2; done; }
start() { "$@" >>"logs/$1" 2>&1 & }

echo "waiting for eth0"
until_true ip link show eth0
ip link set lo up
ip link set eth0 up
ip address add "$1" dev eth0
ip route add default via "$router"
echo 1 >/proc/sys/net/ipv4/ip_forward
mkdir logs lib
mount --no-mtab --bind lib /var/lib
for folder in /run /var/log /usr/libexec; do mount --no-mtab -t tmpfs tmpfs $folder; done
mount --no-mtab -t cgroup2 cgroup2 /sys/fs/cgroup
mount --no-mtab --make-rshared /

certify() {
	openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -keyout "$1.key" -out "$1.crt" -subj "$2" "${@:3}" 2>/dev/null
}
# identity NAME SUBJECT [OPTION...] makes a certificate, and a kubeconfig that uses it.
identity() {
	certify "$@" -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE
	cat >"$1.kubeconfig" <<-END
		clusters: [{name: c, cluster: {server: "https://$address:6443", certificate-authority-data: $(base64 -w0 ca.crt)}}]
		users: [{name: u, user: {client-certificate-data: $(base64 -w0 "$1.crt"), client-key-data: $(base64 -w0 "$1.key")}}]
		contexts: [{name: c, context: {cluster: c, user: u}}]
		current-context: c
	END
}
certify ca /CN=ordinary
identity apiserver /O=system:masters/CN=apiserver -addext "subjectAltName=IP:$address,IP:10.112.0.1"
identity admin /O=system:masters/CN=admin
identity kubelet /O=system:nodes/CN=system:node:ordinary
identity proxy /CN=system:kube-proxy
export KUBECONFIG=$PWD/admin.kubeconfig

# The ranges, the slices' size, the VNI and the port are not the usual ones, so that a guess fails.
start etcd --data-dir /var/lib/etcd --unsafe-no-fsync
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$address" --service-cluster-ip-range 10.112.0.0/20 \
	--tls-cert-file apiserver.crt --tls-private-key-file apiserver.key --client-ca-file ca.crt \
	--kubelet-client-certificate apiserver.crt --kubelet-client-key apiserver.key --kubelet-preferred-address-types InternalIP \
	--service-account-issuer https://kubernetes.default.svc --service-account-key-file apiserver.crt --service-account-signing-key-file apiserver.key \
	--authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction --enable-bootstrap-token-auth --allow-privileged
until_true kubectl get --raw /readyz
# The test shortens the certificates' life, and ends the controller manager to apply that.
echo 24h >certificate-life
while :; do
	kube-controller-manager --kubeconfig admin.kubeconfig --leader-elect=false --secure-port 0 --root-ca-file ca.crt \
		--allocate-node-cidrs --cluster-cidr 10.200.0.0/18 --node-cidr-mask-size 25 --service-account-private-key-file apiserver.key \
		--cluster-signing-cert-file ca.crt --cluster-signing-key-file ca.key --cluster-signing-duration "$(cat certificate-life)" || sleep 1
done >logs/kube-controller-manager 2>&1 &
start kube-scheduler --kubeconfig admin.kubeconfig --leader-elect=false --secure-port 0

mkdir -p cni "registries/$registry"
echo "server = 'http://$registry'" >"registries/$registry/hosts.toml"
cat >containerd.toml <<-END
	version = 3
	disabled_plugins = ['io.containerd.nri.v1.nri', 'io.containerd.internal.v1.opt']
	[plugins.'io.containerd.cri.v1.images']
	use_local_image_pull = true
	pinned_images.sandbox = '$sandbox'
	registry.config_path = '$PWD/registries'
	[plugins.'io.containerd.cri.v1.runtime']
	disable_apparmor = true
	restrict_oom_score_adj = true
	cni = {bin_dirs = ['$PWD/bin'], conf_dir = '$PWD/cni', use_internal_loopback = true}
	containerd.runtimes.runc = {runtime_type = 'io.containerd.runc.v2', options = {BinaryName = '$PWD/bin/nocgroups', NoNewKeyring = true}}
END
start containerd --config containerd.toml
cat >kubelet.yaml <<-END
	apiVersion: kubelet.config.k8s.io/v1beta1
	kind: KubeletConfiguration
	authentication: {x509: {clientCAFile: ca.crt}}
	clusterDNS: [10.112.0.53]
	clusterDomain: cluster.local
	cgroupsPerQOS: false
	enforceNodeAllocatable: []
	failCgroupV1: false
	failSwapOn: false
	makeIPTablesUtilChains: false
	evictionHard: {nodefs.available: 1Mi}
	imageGCHighThresholdPercent: 100
END
until_true test -S /run/containerd/containerd.sock
start kubelet --config kubelet.yaml --kubeconfig kubelet.kubeconfig --hostname-override ordinary --node-ip "$address"
kubectl wait --timeout 10m --for create node/ordinary
kubectl wait --timeout 10m --for 'jsonpath={.spec.podCIDR}' node/ordinary
start kube-proxy --kubeconfig proxy.kubeconfig --hostname-override ordinary --proxy-mode nftables --cluster-cidr 10.200.0.0/18 \
	--conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 --oom-score-adj 0

echo '{"Network": "10.200.0.0/18", "EnableNFTables": true, "Backend": {"Type": "vxlan", "VNI": 7, "Port": 4789}}' >net-conf.json
kubectl create namespace kube-flannel
kubectl -n kube-flannel create configmap kube-flannel-cfg --from-file net-conf.json
NODE_NAME=ordinary start flanneld --kube-subnet-mgr --kubeconfig-file admin.kubeconfig --net-config-path net-conf.json --ip-masq
until_true test -s /run/flannel/subnet.env
. /run/flannel/subnet.env
cat >cni/flannel.conflist <<-END
	{"cniVersion": "1.0.0", "name": "flannel", "plugins": [{"type": "ptp", "mtu": $FLANNEL_MTU, "ipam": {"type": "host-local",
		"subnet": "$(kubectl get node ordinary -o 'jsonpath={.spec.podCIDR}')", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END

kubectl create clusterrolebinding ask --clusterrole system:node-bootstrapper --group system:bootstrappers
kubectl create clusterrolebinding approve --clusterrole system:certificates.k8s.io:certificatesigningrequests:nodeclient --group system:bootstrappers
kubectl create clusterrolebinding renew --clusterrole system:certificates.k8s.io:certificatesigningrequests:selfnodeclient --group system:nodes
kubectl create clusterrolebinding dns --clusterrole view --serviceaccount kube-system:default
kubectl -n kube-system create configmap coredns --from-literal Corefile=$'.:53 {\nerrors\nkubernetes cluster.local\n}'
until_true kubectl -n kube-system get serviceaccount default
kubectl -n kube-system apply -f - <<-END
	{apiVersion: v1, kind: Service, metadata: {name: kube-dns, labels: {k8s-app: kube-dns}},
	spec: {clusterIP: 10.112.0.53, selector: {k8s-app: kube-dns}, ports: [{port: 53, protocol: UDP}]}}
	---
	{apiVersion: v1, kind: Pod, metadata: {name: coredns, labels: {k8s-app: kube-dns}}, spec: {
	containers: [{name: coredns, image: "$sandbox", command: [/coredns, -conf, /etc/coredns/Corefile], readinessProbe: {tcpSocket: {port: 53}, periodSeconds: 1},
	volumeMounts: [{name: program, mountPath: /coredns}, {name: settings, mountPath: /etc/coredns}]}],
	volumes: [{name: program, hostPath: {path: $PWD/bin/coredns}}, {name: settings, configMap: {name: coredns}}]}}
END
kubectl -n kube-system wait --timeout 10m --for condition=Ready pod/coredns
echo "the cluster is up"
wait
