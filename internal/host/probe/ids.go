package probe

import (
	"fmt"
	"strings"

	"kelp/internal/host/sandbox/userns"
)

// IDsCheck names the check on subordinate IDs.
const IDsCheck = "subordinate IDs"

// usualIDs is how many IDs images expect, nobody (65534) included.
const usualIDs = 65536

// Obstacle says why subordinate IDs cannot be used, and what would help. Both
// are empty if they can.
func (c Capabilities) Obstacle() (cause, remedy string) {
	switch {
	case !c.MapIDs.OK() && c.User.UID == 0:
		return string(c.MapIDs), "give them to the container that kelp runs in"
	case !c.MapIDs.OK() && c.User.Name == "" && strings.Contains(string(c.MapIDs), "user name"):
		return string(c.MapIDs), fmt.Sprintf("ask the admin to make your account known on this host, so that getent passwd %d answers", c.User.UID)
	case !c.MapIDs.OK():
		return string(c.MapIDs), "ask the admin to install newuidmap and newgidmap (the package uidmap, or shadow-utils) with their set-ID bits"
	case c.IDs.Single():
		return fmt.Sprintf("%s has no subordinate IDs", c.User), c.askForGrant(usualIDs)
	case !c.Inside.Chown.OK():
		return fmt.Sprintf("%s cannot hold files of subordinate IDs (%s)", c.Folder, c.Inside.Chown), elsewhere
	}
	return "", ""
}

// UsableIDs are the IDs that a cluster gets: all that are granted, or the
// user's own alone.
func (c Capabilities) UsableIDs() userns.IDs {
	if cause, _ := c.Obstacle(); cause != "" || c.StaysSingle != "" {
		return c.IDs.Own()
	}
	return c.IDs
}

const singleIDCost = ", so all pods run on your one ID: they see the users they ask for, but file owners protect nothing between those, and pods with hostUsers: false are refused"

func (c Capabilities) checkIDs() Check {
	const name = IDsCheck
	size := min(c.IDs.UIDs.Size(), c.IDs.GIDs.Size()) - 1
	switch cause, remedy := c.Obstacle(); {
	case cause != "":
		return Check{name, Warning, cause + singleIDCost, "before you make a cluster that needs more, " + remedy}
	case c.StaysSingle != "":
		return Check{name, Warning, "the cluster was made with a single ID and keeps it" + singleIDCost,
			fmt.Sprintf("to use your %d subordinate IDs, save what you need and run %s, or use another --name", size, c.StaysSingle)}
	case size < usualIDs-1:
		return Check{name, Warning, fmt.Sprintf("only %d subordinate IDs: images and pods that use a higher ID will fail", size), c.askForGrant(usualIDs)}
	}
	return Check{name, OK, fmt.Sprintf("%d UIDs and %d GIDs", c.IDs.UIDs.Size()-1, c.IDs.GIDs.Size()-1), ""}
}
