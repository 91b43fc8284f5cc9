package buildclient

import (
	"regexp"
	"strings"

	"github.com/moby/buildkit/client"

	"kelp/internal/sys/untrusted"
)

// styles are the escapes with which a step colours its output and moves the cursor.
var styles = regexp.MustCompile(`\x1b\[[0-9;?]*[A-Za-z]`)

// lineEnds breaks the line where a step's own progress bar goes back to its start.
var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// cleaned passes on the builder's progress without its control characters.
func cleaned(statuses <-chan *client.SolveStatus) chan *client.SolveStatus {
	clean := make(chan *client.SolveStatus)
	go func() {
		defer close(clean)
		for s := range statuses {
			cleanStatus(s)
			clean <- s
		}
	}()
	return clean
}

func cleanStatus(s *client.SolveStatus) {
	for _, v := range s.Vertexes {
		v.Name, v.Error = untrusted.Text(v.Name), untrusted.Text(v.Error)
		if group := v.ProgressGroup; group != nil {
			group.Name = untrusted.Text(group.Name)
		}
	}
	for _, status := range s.Statuses {
		status.ID, status.Name = untrusted.Text(status.ID), untrusted.Text(status.Name)
	}
	for _, log := range s.Logs {
		text := lineEnds.Replace(string(styles.ReplaceAll(log.Data, nil)))
		log.Data = []byte(untrusted.Text(text))
	}
	for _, warning := range s.Warnings {
		warning.Short, warning.Detail = []byte(untrusted.Text(string(warning.Short))), nil
	}
}
