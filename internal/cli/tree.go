package cli

import "github.com/spf13/cobra"

// Tree returns the commands, to make man pages and completions of.
func Tree() *cobra.Command { return new(app).command() }
