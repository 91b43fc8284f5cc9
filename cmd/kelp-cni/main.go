// kelp-cni is the CNI plugin that connects a pod to its node.
package main

import "kelp/internal/node/net/cni"

func main() { cni.Main() }
