apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-test
  annotations: {helm.sh/hook: test}
spec:
  restartPolicy: Never
  containers:
  - name: fetch
    image: registry.test/toolbox:1
    command: [timeout, "240", sh, -c, 'until timeout 5 wget -qO- "$0" | grep -Fx "$1"; do sleep 1; done']
    args: [{{ quote .Release.Name }}, {{ quote .Values.greeting }}]
