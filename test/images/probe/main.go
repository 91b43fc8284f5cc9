// Probe tries what programs rely on between two containers of a pod.
//
//	probe partner DIR...   holds locks and a socket in each folder, and 64 MiB of memory
//	probe locks DIR        says whether the partner's locks are seen
//	probe socket DIR       prints the user that the partner sees at its socket
//	probe watch DIR        says whether the partner's new file gives an event
//	probe memory DIR       prints what the partner writes to a mapped file
//	probe settings DIR     prints the file "key" after each update of a volume
//	probe hog              takes 300 MiB of memory
//	probe euid             prints its effective user
//
// It is built by itself, so it may import only the standard library.
package main

import (
	"bytes"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"
)

func main() {
	switch dirs := os.Args[2:]; os.Args[1] {
	case "partner":
		for _, dir := range dirs {
			serve(dir)
		}
		idle(64)
	case "locks":
		fmt.Println(lock(dirs[0]))
	case "socket":
		fmt.Println(ask(dirs[0]))
	case "watch":
		events := watch(dirs[0], syscall.IN_CREATE)
		check(events.SetReadDeadline(time.Now().Add(30 * time.Second)))
		ask(dirs[0])
		must(events.Read(make([]byte, 4096)))
		fmt.Println("event")
	case "memory":
		page := mapped(dirs[0])
		clear(page)
		ask(dirs[0])
		fmt.Printf("%s\n", bytes.TrimRight(page, "\x00"))
	case "settings":
		events := watch(dirs[0], syscall.IN_MOVED_TO)
		go func() {
			for {
				must(events.Read(make([]byte, 4096)))
				fmt.Printf("updated to %s\n", must(os.ReadFile(dirs[0]+"/key")))
			}
		}()
		idle(0)
	case "hog":
		idle(300)
	case "euid":
		fmt.Println(os.Geteuid())
	}
}

// idle holds so many MiB until it is told to stop.
func idle(size int) {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	held := bytes.Repeat([]byte{1}, size<<20)
	fmt.Println("ready")
	<-stop
	runtime.KeepAlive(held)
}

// serve answers each connection with the caller's user, after it has made a
// file and written to the mapped one.
func serve(dir string) {
	lock(dir)
	page := mapped(dir)
	_ = os.Remove(dir + "/socket")
	l := must(net.Listen("unix", dir+"/socket"))
	go func() {
		for {
			c := must(l.Accept())
			must(os.CreateTemp(dir, "new")).Close()
			copy(page, "written")
			check(must(c.(*net.UnixConn).SyscallConn()).Control(func(fd uintptr) {
				_, _ = fmt.Fprint(c, must(syscall.GetsockoptUcred(int(fd), syscall.SOL_SOCKET, syscall.SO_PEERCRED)).Uid)
			}))
			c.Close()
		}
	}()
}

func ask(dir string) string { return string(must(io.ReadAll(must(net.Dial("unix", dir+"/socket"))))) }

// lock takes both kinds of lock, and says which were held already.
func lock(dir string) string {
	fd := must(syscall.Open(dir+"/lock", syscall.O_RDWR|syscall.O_CREAT, 0o600))
	state := map[bool]string{true: "free", false: "held"}
	return "flock " + state[syscall.Flock(fd, syscall.LOCK_EX|syscall.LOCK_NB) == nil] +
		", fcntl " + state[syscall.FcntlFlock(uintptr(fd), syscall.F_SETLK, &syscall.Flock_t{Type: syscall.F_WRLCK}) == nil]
}

func mapped(dir string) []byte {
	fd := must(syscall.Open(dir+"/mapped", syscall.O_RDWR|syscall.O_CREAT, 0o600))
	check(syscall.Ftruncate(fd, 4096))
	return must(syscall.Mmap(fd, 0, 4096, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED))
}

func watch(dir string, events uint32) *os.File {
	fd := must(syscall.InotifyInit1(syscall.IN_NONBLOCK))
	must(syscall.InotifyAddWatch(fd, dir, events))
	return os.NewFile(uintptr(fd), "inotify")
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}
