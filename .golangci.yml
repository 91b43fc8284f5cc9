version: "2"

run:
  relative-path-mode: gomod

linters:
  default: standard
  # make lint runs go vet itself.
  disable: [govet]
  enable: [depguard]
  settings:
    depguard:
      # These keep the boundary; see "Source tree" in docs/architecture.md. A test
      # may import both sides, to let them speak to each other.
      rules:
        sys:
          files: ["**/internal/sys/**", "!$test"]
          list-mode: lax
          allow: [kelp/internal/sys/]
          deny:
            - {pkg: kelp/, desc: sys imports nothing else of kelp}
        contract:
          files: ["**/internal/contract/**", "!$test"]
          list-mode: lax
          allow: [kelp/internal/sys/, kelp/internal/contract/]
          deny:
            - {pkg: kelp/, desc: contract imports only sys}
        host:
          files: ["**/internal/host/**", "!$test"]
          list-mode: lax
          allow: [kelp/internal/sys/, kelp/internal/contract/, kelp/internal/host/]
          deny:
            - {pkg: kelp/, desc: "host imports only contract and sys; put what both sides need in contract"}
        node:
          # A package whose name ends in "test" helps other packages' tests.
          files: ["**/internal/node/**", "!$test", "!**/*test/*.go"]
          list-mode: lax
          allow: [kelp/internal/sys/, kelp/internal/contract/, kelp/internal/node/]
          deny:
            - {pkg: kelp/, desc: "node imports only contract and sys; put what both sides need in contract"}
        cli:
          files: ["**/internal/cli/**", "!$test"]
          list-mode: lax
          deny:
            - {pkg: kelp/internal/node/, desc: the commands run on the host}
        kubernetes-libraries:
          files:
            - "**/internal/**"
            - "!**/internal/node/**"
            - "!**/internal/host/kube/**"
            - "!**/internal/contract/mixed/mixedapi/**"
            - "!$test"
          list-mode: lax
          deny:
            - {pkg: k8s.io/, desc: "outside the node, only host/kube and contract/mixed/mixedapi import Kubernetes"}
            - {pkg: kelp/internal/contract/mixed/mixedapi, desc: it imports Kubernetes}
            - {pkg: kelp/internal/host/kube/, desc: it imports Kubernetes}
        kubernetes-itself:
          files:
            - "**/internal/**"
            - "!**/internal/node/controlplane/**"
            - "!**/internal/node/kubelet/**"
            - "!**/internal/node/daemons/**"
            - "!**/internal/node/component/**"
            - "!$test"
          list-mode: lax
          deny:
            - {pkg: k8s.io/kubernetes/, desc: "its packages change with each release, so only controlplane, kubelet, daemons and component use them"}
  exclusions:
    rules:
      # What Close reports matters only for written files, where it is checked.
      - linters: [errcheck]
        text: "Error return value of `.*Close` is not checked"

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
