package cli

import (
	"slices"
	"strings"

	"github.com/spf13/cobra"
)

// helpGroups head the help. Any other command is listed after them.
var helpGroups = []struct{ title, commands string }{
	{"Run a cluster:", "up down delete list"},
	{"Use a cluster:", "kubectl kubeconfig login build builder image connect proxy shell"},
	{"Add hosts, back up, and run as a service:", "token join snapshot rotate service"},
	{"Troubleshoot:", "status logs doctor"},
}

// otherWords are what a user of other tools types, by the command they mean.
var otherWords = map[string]string{
	"up":      "start create init",
	"down":    "stop",
	"delete":  "rm remove destroy",
	"kubectl": "get apply describe run create exec",
	"shell":   "ssh exec",
	"image":   "load",
	"connect": "tunnel intercept",
}

// guide helps a newcomer to find the right one of root's commands.
func guide(root *cobra.Command) {
	for _, group := range helpGroups {
		root.AddGroup(&cobra.Group{ID: group.title, Title: group.title})
	}
	for _, cmd := range root.Commands() {
		cmd.SuggestFor = strings.Fields(otherWords[cmd.Name()])
		for _, group := range helpGroups {
			if slices.Contains(strings.Fields(group.commands), cmd.Name()) {
				cmd.GroupID = group.title
			}
		}
	}
}
