#!/bin/bash
#SBATCH --job-name=kelp
#SBATCH --ntasks-per-node=1
#
# Makes a Kubernetes cluster of this Slurm job's nodes, runs a Job with a pod on
# each, prints the pods' output as it comes, and removes the cluster.
#
#   sbatch --nodes 4 kelp.sbatch JOB.yaml [IMAGE.tar...]
set -euo pipefail

# open_node gives this host a state folder, which goes however the script ends.
open_node() {
	trap 'exit 143' TERM INT HUP PIPE
	state=
	trap close_node EXIT
	state=$(mktemp -d "${KELP_SCRATCH:-${TMPDIR:-/tmp}}/kelp-$SLURM_JOB_ID.XXXXXX")
	local name=${SLURMD_NODENAME,,}
	export KELP_HOME=$state KELP_CLUSTER=${name//[^a-z0-9]/-} KUBECONFIG=$state/kubeconfig KUBECACHEDIR=$state/cache
}

close_node() {
	trap '' TERM INT HUP PIPE
	set +e
	[[ -n ${owes_answer-} ]] && echo "$SLURMD_NODENAME could not join"
	# The end of their input tells the workers to go. A signal to srun would
	# have them killed before they have cleaned up.
	[[ -n ${to_workers-} ]] && exec {to_workers}>&-
	local children
	mapfile -t children < <(jobs -p | grep -vx "${srun_pid-}")
	kill "${children[@]}" 2>/dev/null
	# Only kelp can remove the files of subordinate IDs. Slurm's own signal may
	# come late, and interrupt the first try.
	[[ -d $state/clusters ]] && { kelp delete --yes || kelp delete --yes; }
	wait
	[[ -n $state ]] && rm -rf "$state"
}

# node_config is KELP_CONFIG over one default: a log is not rotated, which could
# take its start away before follow_logs has read it.
node_config() {
	local patch=(--patch '{}')
	[[ -n ${KELP_CONFIG-} ]] && patch=(--patch-file "$KELP_CONFIG")
	kelp kubectl patch --local --filename - --type merge "${patch[@]}" --output yaml <<-END | grep -v '^kind:'
		{"apiVersion": "kelp/v1", "kind": "Config", "kubelet": {"config": {"containerLogMaxSize": "1Ti"}}}
	END
}

# start_node runs kelp up or kelp join, and returns when the node is ready. In
# the foreground, the node cannot outlive a job that is killed.
start_node() {
	local config
	config=$(node_config) || return
	# Relative paths in the config start at its folder.
	env --chdir "$(dirname "${KELP_CONFIG:-.}")" kelp "$@" --name "$KELP_CLUSTER" --config - --foreground <<<"$config" >&2 &
	until [[ $(kelp status 2>/dev/null) =~ State:\ +running ]]; do
		kill -0 $! 2>/dev/null || return
		sleep 1
	done
}

# worker reads a token, answers whether it has joined, and stays until its input ends.
worker() {
	set -euo pipefail
	local token
	read -r token
	owes_answer=yes
	open_node
	start_node join --token-file <(echo "$token")
	owes_answer=
	echo joined
	read -r || true
}

# own_address is this host's address on the way to the job's last node.
own_address() {
	local last
	last=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | grep -vxF "$SLURMD_NODENAME" | tail -n 1)
	last=$(scontrol show node "$last" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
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
	while ((count--)); do
		read -r answer <&"${COPROC[0]}" || answer="srun has ended"
		[[ $answer == joined ]] || fail "$answer"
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
	local pods=(kelp kubectl get pods --selector "batch.kubernetes.io/job-name=${job#*/}" --output go-template --template '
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

(($# > 0)) || fail "usage: sbatch --nodes N kelp.sbatch JOB.yaml [IMAGE.tar...]"
for file; do
	[[ -r $file ]] || fail "cannot read $file"
done
command -v kelp >/dev/null || fail "kelp is not on the PATH"
manifest=$1 nodes=${SLURM_JOB_NUM_NODES:?submit this script with sbatch}
shift

open_node
if ((nodes > 1)); then
	address=$(own_address)
	start_node up --advertise-address "$address"
	join_workers $((nodes - 1))
else
	start_node up
fi
(($# == 0)) || await kelp image load -- "$@" >&2

job=$(kelp kubectl patch --local --filename "$manifest" --type merge --output yaml \
	--patch "{\"spec\": {\"completions\": $nodes, \"parallelism\": $nodes}}" | kelp kubectl create --filename - --output name)
echo "Running $job on $nodes nodes" >&2
started_containers | follow_logs &
wait $!
succeeded=$(kelp kubectl get "$job" --output 'jsonpath={.status.succeeded}')
((succeeded == nodes)) || fail "$job succeeded on ${succeeded:-0} of $nodes nodes"
