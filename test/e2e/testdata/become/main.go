// Become ID PROGRAM ARGS drops root as gosu does: from many threads, with no C
// library. It first checks that it cannot take root back.
package main

import (
	"errors"
	"log"
	"os"
	"strconv"
	"syscall"
)

func main() {
	id, err := strconv.Atoi(os.Args[1])
	if err := errors.Join(err, syscall.Setgroups([]int{id, 44}), syscall.Setgid(id), syscall.Setuid(id)); err != nil {
		log.Fatal(err)
	}
	if os.Getuid() != id || os.Getegid() != id || syscall.Setuid(0) == nil || syscall.Setgid(0) == nil {
		log.Fatal("the change of user did not hold")
	}
	log.Fatal(syscall.Exec(os.Args[2], os.Args[2:], os.Environ()))
}
