version: "2"

run:
  relative-path-mode: gomod

linters:
  default: standard
  # make lint runs go vet itself.
  disable: [govet]
  exclusions:
    rules:
      # What Close reports matters only for written files, where it is checked.
      - linters: [errcheck]
        text: "Error return value of `.*Close` is not checked"

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
