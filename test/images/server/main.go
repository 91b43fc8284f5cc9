// Server is the far end of tests' connections, in a pod. It listens on:
//
//	7007, TCP and UDP  sends back what it gets
//	7008, TCP and UDP  answers "HOSTNAME CLIENT-ADDRESS"
//	8080, HTTP         / answers the same; /env/NAME gives a variable,
//	                   and /header/NAME a header of the request
//	8443, HTTPS        if /tls or $TLS_DIR has tls.crt and tls.key: an admission webhook
//	                   at /admit, and the API group greetings.example.com/v1
//
// As "server get URL" it instead prints the status of one request, which
// busybox cannot make over modern TLS. As "server slow-sum ADDRESS" it listens only
// there, is slow to start reading, and answers with the SHA-256 of all that it got.
//
// It is built by itself, so it may import only the standard library.
package main

import (
	"cmp"
	"crypto/sha256"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"
)

func main() {
	if len(os.Args) == 3 && os.Args[1] == "get" {
		client := http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}}
		fmt.Println(must(client.Get(os.Args[2])).Status)
		return
	}
	if len(os.Args) == 3 && os.Args[1] == "slow-sum" {
		serveTCP(os.Args[2], slowSum)
		awaitStop()
		return
	}
	serveTCP(":7007", func(c net.Conn) { _, _ = io.Copy(c, c) })
	serveUDP(":7007", func(data []byte, _ net.Addr) []byte { return data })
	serveTCP(":7008", func(c net.Conn) { _, _ = io.WriteString(c, identify(c.RemoteAddr().String())) })
	serveUDP(":7008", func(_ []byte, from net.Addr) []byte { return []byte(identify(from.String())) })

	http.HandleFunc("/{$}", func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, identify(r.RemoteAddr)) })
	http.HandleFunc("/env/{name}", func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, os.Getenv(r.PathValue("name"))+"\n")
	})
	http.HandleFunc("/header/{name}", func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, r.Header.Get(r.PathValue("name"))+"\n")
	})
	http.HandleFunc("POST /admit", admit)
	http.HandleFunc("/apis/"+group, discovery)
	http.HandleFunc("/apis/"+group+"/greetings/{name}", greeting)
	keys := cmp.Or(os.Getenv("TLS_DIR"), "/tls")
	if _, err := os.Stat(keys + "/tls.crt"); err == nil {
		l := must(net.Listen("tcp", ":8443"))
		go func() { log.Fatal(http.ServeTLS(l, nil, keys+"/tls.crt", keys+"/tls.key")) }()
	}
	// Last, so that a probe of this port vouches for all.
	l := must(net.Listen("tcp", ":8080"))
	go func() { log.Fatal(http.Serve(l, nil)) }()
	awaitStop()
}

func slowSum(c net.Conn) {
	time.Sleep(2 * time.Second)
	sum := sha256.New()
	if _, err := io.Copy(sum, c); err == nil {
		_, _ = fmt.Fprintf(c, "%x", sum.Sum(nil))
	}
}

func awaitStop() {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM, syscall.SIGINT)
	fmt.Println("listening")
	fmt.Println("stopping:", <-stop)
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

func identify(client string) string {
	host, _, _ := net.SplitHostPort(client)
	return must(os.Hostname()) + " " + host + "\n"
}

func serveTCP(address string, handle func(net.Conn)) {
	l := must(net.Listen("tcp", address))
	go func() {
		for {
			c := must(l.Accept())
			go func() {
				defer c.Close()
				handle(c)
			}()
		}
	}()
}

func serveUDP(address string, answer func(data []byte, from net.Addr) []byte) {
	c := must(net.ListenPacket("udp", address))
	go func() {
		buf := make([]byte, 1<<16)
		for {
			if n, from, err := c.ReadFrom(buf); err == nil {
				_, _ = c.WriteTo(answer(buf[:n], from), from)
			}
		}
	}()
}

type object = map[string]any

func reply(w http.ResponseWriter, v object) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(v)
}

// admit refuses an object named "forbidden", and annotates any other.
func admit(w http.ResponseWriter, r *http.Request) {
	var review struct{ Request struct{ UID, Name string } }
	if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	response := object{"uid": review.Request.UID, "allowed": false, "status": object{"message": "the test webhook refuses that name"}}
	if review.Request.Name != "forbidden" {
		patch := []object{{"op": "add", "path": "/metadata/annotations", "value": object{"admitted-by": must(os.Hostname())}}}
		response = object{"uid": review.Request.UID, "allowed": true, "patchType": "JSONPatch", "patch": must(json.Marshal(patch))}
	}
	reply(w, object{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
}

const group = "greetings.example.com/v1"

func discovery(w http.ResponseWriter, _ *http.Request) {
	reply(w, object{"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": group, "resources": []object{
		{"name": "greetings", "singularName": "greeting", "kind": "Greeting", "namespaced": false, "verbs": []string{"get"}},
	}})
}

// greeting tells whom the API server says it is asking for.
func greeting(w http.ResponseWriter, r *http.Request) {
	reply(w, object{
		"apiVersion": group, "kind": "Greeting", "metadata": object{"name": r.PathValue("name")},
		"user": r.Header.Get("X-Remote-User"), "servedBy": must(os.Hostname()),
	})
}
