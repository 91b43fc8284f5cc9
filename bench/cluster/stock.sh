#!/bin/sh
# The stock stack, as root of RootlessKit's namespaces: stock.sh DATA REGISTRY.
# The working folder has its credentials. Each setting here is one that it
# cannot start without, or that a cluster needs to be compared with kelp's.
# A line of input says that the API is ready, and the end of input stops it.
set -eu
data=$1 registry=$2 node=10.0.2.100 pods=10.244.0.0/24
bin=$PWD/bin
PATH=$bin:/usr/sbin:/usr/bin:/sbin:/bin

mkdir -p "$data/lib" "$data/log"
mount --bind "$data/lib" /var/lib
mount --bind "$data/log" /var/log
mount -t cgroup2 none /sys/fs/cgroup
echo 1 >/proc/sys/net/ipv4/ip_forward
nft "add table ip stock; add chain ip stock out { type nat hook postrouting priority 100; }; add rule ip stock out ip saddr $pods oif tap0 masquerade"

etc=/run/stock
mkdir -p $etc/cni "$etc/registries/$registry"
echo "server = 'http://$registry'" >"$etc/registries/$registry/hosts.toml"
cat >$etc/containerd.toml <<-EOF
	version = 3
	[plugins.'io.containerd.cri.v1.images']
	pinned_images.sandbox = '$registry/pause:1'
	registry.config_path = '$etc/registries'
	[plugins.'io.containerd.cri.v1.runtime']
	disable_apparmor = true
	restrict_oom_score_adj = true
	cni = {bin_dirs = ['$bin'], conf_dir = '$etc/cni', use_internal_loopback = true}
	containerd.runtimes.runc = {runtime_type = 'io.containerd.runc.v2', options = {BinaryName = '$bin/nocgroups', NoNewKeyring = true}}
EOF
cat >$etc/cni/pods.conflist <<-EOF
	{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp",
	"ipam": {"type": "host-local", "subnet": "$pods", "routes": [{"dst": "0.0.0.0/0"}], "dataDir": "/run/ipam"}}]}
EOF
cat >$etc/kubelet.yaml <<-EOF
	apiVersion: kubelet.config.k8s.io/v1beta1
	kind: KubeletConfiguration
	clusterDomain: cluster.local
	clusterDNS: [$node]
	failCgroupV1: false
	failSwapOn: false
	cgroupsPerQOS: false
	enforceNodeAllocatable: []
	evictionHard: {memory.available: 100Mi}
EOF
cat >$etc/Corefile <<-EOF
	.:53 {
	bind $node
	errors
	kubernetes cluster.local in-addr.arpa ip6.arpa {
	kubeconfig $PWD/kubeconfig
	fallthrough in-addr.arpa ip6.arpa
	}
	forward . /etc/resolv.conf
	cache 30 {
	disable success cluster.local
	disable denial cluster.local
	}
	loadbalance
	}
EOF

trap 'echo "a component ended" >&2; tail -n 2 /var/log/*.log >&2; exit 1' CHLD
started=
start() {
	"$@" </dev/null >>"/var/log/$1.log" 2>&1 &
	started="$! $started"
}
start etcd --data-dir /var/lib/etcd
start containerd --config $etc/containerd.toml
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --service-cluster-ip-range 10.96.0.0/16 \
	--authorization-mode Node,RBAC --token-auth-file tokens.csv --tls-cert-file tls.crt --tls-private-key-file tls.key \
	--service-account-issuer https://kubernetes.default.svc --service-account-key-file tokens.key --service-account-signing-key-file tokens.key
# Started sooner, the rest would fall into back-offs. Leader election is off, as
# in kelp: with it, a second start would mostly wait for the old lease to end.
if read -r _; then
	start kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --service-account-private-key-file tokens.key
	start kube-scheduler --kubeconfig kubeconfig --leader-elect=false
	start kubelet --kubeconfig kubeconfig --config $etc/kubelet.yaml
	start kube-proxy --kubeconfig kubeconfig --proxy-mode nftables --conntrack-max-per-core 0 \
		--conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
	start coredns -conf $etc/Corefile
	read -r _ || true
fi
trap - CHLD
for pid in $started; do
	kill "$pid" && wait "$pid" || true
done
