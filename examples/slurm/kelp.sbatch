#!/bin/bash
#SBATCH --job-name=kelp
#SBATCH --ntasks-per-node=1
#SBATCH --dependency=singleton
#
# Starts your Kubernetes cluster on this Slurm job's nodes, runs a Job with a pod on
# each, prints the pods' output as it comes, and stops the cluster. The cluster keeps
# its objects, images and shared volumes for the next job.
#
#   sbatch --nodes 4 kelp.sbatch MANIFEST.yaml [IMAGE...]
set -euo pipefail

# open_node gives this host a scratch folder, which goes however the script ends.
open_node() {
	trap 'exit 143' TERM INT HUP PIPE
	scratch=
	trap close_node EXIT
	scratch=$(mktemp -d "${KELP_SCRATCH:-${TMPDIR:-/tmp}}/kelp-$SLURM_JOB_ID.XXXXXX")
	export KUBECACHEDIR=$scratch/cache
}

close_node() {
	trap '' TERM INT HUP PIPE
	set +e
	[[ -n ${owes_answer-} ]] && echo "failed $SLURMD_NODENAME could not join"
	# The end of their input tells the workers to go. A signal to srun would
	# have them killed before they have cleaned up.
	[[ -n ${to_workers-} ]] && exec {to_workers}>&-
	local children
	mapfile -t children < <(jobs -p | grep -vx -e "${srun_pid-}" -e "${node_pid-}")
	kill "${children[@]}" 2>/dev/null
	# The workers need the control plane to leave the cluster.
	[[ -n ${srun_pid-} ]] && wait "$srun_pid"
	if [[ -d $scratch/clusters ]]; then
		# Only kelp can remove the files of subordinate IDs. Slurm's own signal may
		# come late, and interrupt the first try.
		kelp delete --yes || kelp delete --yes
	elif [[ -n ${node_ready-} ]]; then
		kelp down --now
	fi
	kill "${node_pid-}" 2>/dev/null
	wait
	[[ -n $scratch ]] && rm -rf "$scratch"
}

# node_config is KELP_CONFIG over two defaults: the folder of shared volumes, and that
# a log is not rotated, which could take its start away before follow_logs has read it.
node_config() {
	local patch=(--patch '{}')
	[[ -n ${KELP_CONFIG-} ]] && patch=(--patch-file "$KELP_CONFIG")
	kelp kubectl patch --local --filename - --type merge "${patch[@]}" --output yaml <<-END | grep -v '^kind:'
		{"apiVersion": "kelp/v1", "kind": "Config", "storage": {"sharedFolder": "~"},
		 "kubelet": {"config": {"containerLogMaxSize": "1Ti"}}}
	END
}

# start_node runs kelp up or kelp join, and prints kelp's messages when the node is ready
# or has failed. In the foreground, the node cannot outlive a job that is killed.
start_node() {
	local config
	config=$(node_config) || return
	: >"$scratch/messages"
	# Relative paths in the config start at its folder.
	env --chdir "$(dirname "${KELP_CONFIG:-.}")" kelp "$@" --name "$KELP_CLUSTER" --config - --foreground <<<"$config" &>>"$scratch/messages" &
	node_pid=$!
	while kill -0 "$node_pid" 2>/dev/null; do
		grep -q ' is up in ' "$scratch/messages" && node_ready=yes && break
		sleep 0.5
	done
	sed 's/^/says /' "$scratch/messages"
	[[ -n ${node_ready-} ]]
}

# say_once prints a node's message, unless another node has said the same.
declare -A said
say_once() {
	[[ -n ${said[$1]-} ]] || printf '%s\n' "${1#says }" >&2
	said[$1]=yes
}

# worker reads a token, answers whether it has joined, and stays until its input ends.
# Its state is in the scratch folder, so it takes none of the home's quota.
worker() {
	set -euo pipefail
	local token name=${SLURMD_NODENAME,,}
	read -r token
	owes_answer=yes
	open_node
	export KELP_HOME=$scratch KELP_CLUSTER=${name//[^a-z0-9]/-}
	start_node join --token-file <(echo "$token")
	owes_answer=
	echo joined
	read -r || true
}

# own_address is this host's address on the way to the job's last node, or else to the login node.
own_address() {
	local last
	last=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | { grep -vxF "$SLURMD_NODENAME" || true; } | tail -n 1)
	if [[ -n $last ]]; then
		last=$(scontrol show node "$last" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
	else
		last=$SLURM_SUBMIT_HOST
	fi
	last=$({ getent ahostsv4 "$last" || getent ahostsv6 "$last"; } | awk 'NR == 1 { print $1 }')
	PATH=$PATH:/usr/sbin:/sbin ip -oneline route get "$last" | sed 's/.* src \([^ ]*\).*/\1/'
}

join_workers() {
	local count=$1 token answer
	token=$(kelp token create)
	coproc srun --nodes "$count" --ntasks "$count" --exclude "$SLURMD_NODENAME" --whole --cpu-bind none \
		--input all --export ALL --kill-on-bad-exit=0 --wait 0 \
		bash -c "$(declare -f open_node close_node node_config start_node worker); worker"
	srun_pid=$COPROC_PID to_workers=${COPROC[1]}
	echo "$token" >&"$to_workers"
	while ((count)); do
		read -r answer <&"${COPROC[0]}" || answer="srun has ended"
		case $answer in
		joined) count=$((count - 1)) ;;
		says*) say_once "$answer" ;;
		*) fail "${answer#failed }" ;;
		esac
	done
}

fail() {
	echo "kelp.sbatch: $*" >&2
	exit 1
}

# await runs a long command so that a signal is handled at once.
await() {
	"$@" &
	wait $!
}

# started_containers prints POD CONTAINER ID end for the containers of the Job's pods,
# whenever a pod changes, until the Job has ended. One that has not run has no ID.
started_containers() {
	local pods=(kelp kubectl get pods --selector "batch.kubernetes.io/controller-uid=$uid" --output go-template --template '
		{{- define "status"}}{{.name}} {{if or .state.running .state.terminated .lastState.terminated}}{{.containerID}}{{end}} end{{"\n"}}{{end}}
		{{- define "pod"}}{{$pod := .metadata.name}}
			{{- range .status.initContainerStatuses}}{{$pod}} {{template "status" .}}{{end}}
			{{- range .status.containerStatuses}}{{$pod}} {{template "status" .}}{{end}}
		{{- end}}
		{{- if eq .kind "Pod"}}{{template "pod" .}}{{else}}{{range .items}}{{template "pod" .}}{{end}}{{end}}')
	trap 'exit 143' TERM INT HUP PIPE
	trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
	while :; do
		# A Job's first condition says how it ends. The API server ends a watch after a while.
		kelp kubectl wait "$job" --for 'jsonpath={.status.conditions[0].type}' --timeout -1s >/dev/null &
		"${pods[@]}" --watch &
		wait -n || return
		kill $(jobs -p) 2>/dev/null || true
		wait
		echo # The watch may have ended within a line.
		[[ -z $(kelp kubectl get "$job" --output 'jsonpath={.status.conditions[0].type}') ]] || break
	done
	"${pods[@]}"
}

# follow_logs prints the output of each run of each container that its input
# names, and returns when all have ended.
follow_logs() {
	local pod container id end
	local -A seen
	while read -r pod container id end; do
		[[ $end == end && -z ${seen[$id]-} ]] || continue
		seen[$id]=yes
		kelp kubectl logs "$pod" --container "$container" --follow --prefix </dev/null &
	done
	wait
}

# apply_manifest applies all of a manifest's objects, and then creates its one Job with
# a pod for each node. It prints the Job's name.
apply_manifest() {
	local objects jobs others
	objects=$(kelp kubectl create --dry-run=client --filename "$1" --output 'jsonpath={.apiVersion}/{.kind} {@}{"\n"}')
	jobs=$(sed -n 's|^batch/v1/Job ||p' <<<"$objects") others=$(sed '\|^batch/v1/Job |d; s/^[^ ]* //' <<<"$objects")
	[[ -n $jobs && $jobs != *$'\n'* ]] || fail "$1 must have exactly one Job"
	[[ -z $others ]] || kelp kubectl apply --filename - <<<"$others" >&2 || return
	kelp kubectl patch --local --filename - --type merge --output json <<<"$jobs" --patch "{
		\"metadata\": {\"labels\": {\"slurm/job\": \"$SLURM_JOB_ID\"}},
		\"spec\": {\"completions\": $nodes, \"parallelism\": $nodes, \"template\": {\"metadata\": {\"annotations\": {\"slurm/nodes\": \"$nodes\"}}}}}" |
		kelp kubectl create --filename - --output name
}

(($# > 0)) || fail "usage: sbatch --nodes N kelp.sbatch MANIFEST.yaml [IMAGE...]"
for file; do
	[[ -r $file ]] || fail "cannot read $file"
done
command -v kelp >/dev/null || fail "kelp is not on the PATH"
manifest=$1 nodes=${SLURM_JOB_NUM_NODES:?submit this script with sbatch}
shift

export KELP_CLUSTER=${KELP_CLUSTER:-slurm}
export KUBECONFIG=$HOME/.kube/kelp-$KELP_CLUSTER
open_node
address=$(own_address)
start_node up --advertise-address "$address" >"$scratch/said" || true
while read -r message; do say_once "$message"; done <"$scratch/said"
[[ -n ${node_ready-} ]] || fail "the cluster did not start"

# An earlier job has left its Job, and if it was killed also its workers' Nodes.
kelp kubectl delete jobs --all-namespaces --selector slurm/job --wait=false --ignore-not-found --output name >&2
kelp kubectl delete nodes --selector '!node-role.kubernetes.io/control-plane' --ignore-not-found --output name >&2
((nodes == 1)) || join_workers $((nodes - 1))
(($# == 0)) || await kelp image load -- "$@" >&2

job=$(apply_manifest "$manifest")
uid=$(kelp kubectl get "$job" --output 'jsonpath={.metadata.uid}')
echo "Running $job on $nodes nodes; on a login node, try: kelp kubectl --name $KELP_CLUSTER get pods" >&2
started_containers | follow_logs &
wait $!
succeeded=$(kelp kubectl get "$job" --output 'jsonpath={.status.succeeded}')
((succeeded == nodes)) || fail "$job succeeded on ${succeeded:-0} of $nodes nodes"
