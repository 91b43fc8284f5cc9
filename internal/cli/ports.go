package cli

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// portList is the value of a flag that names one port each time.
type portList []uint16

func (*portList) Type() string { return "port" }

func (l *portList) String() string { return strings.Trim(fmt.Sprint(*l), "[]") }

func (l *portList) Set(text string) error {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || port == 0 {
		return errors.New("want a number from 1 to 65535")
	} else if !slices.Contains(*l, uint16(port)) {
		*l = append(*l, uint16(port))
	}
	return nil
}
