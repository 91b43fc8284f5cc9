"""Both ends of the tests of direct sockets. The first argument names a function below."""
import ctypes, errno, os, select, signal, socket, struct, sys, threading, time

SO_DETACH_FILTER, SO_LOCK_FILTER, SO_NETNS_COOKIE = 27, 44, 71
libc = ctypes.CDLL(None, use_errno=True)


def kind(s):
    """A direct socket belongs to another network namespace than a new one."""
    with socket.socket() as own:
        same = s.getsockopt(socket.SOL_SOCKET, SO_NETNS_COOKIE, 8) == own.getsockopt(socket.SOL_SOCKET, SO_NETNS_COOKIE, 8)
    return "ordinary" if same else "direct"


def describe(s):
    return f"{kind(s)} {s.getsockname()[0]} {s.getpeername()[0]}"


def new(host):
    return socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)


def interrupt_often():
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)


def serve():
    """Port 9000 greets each client with what it sees of it, and then echoes. 9001 accepts only when told to."""
    late = socket.create_server(("", 9001))
    signal.signal(signal.SIGUSR1, lambda *_: threading.Thread(target=echo, args=late.accept()[:1]).start())
    signal.signal(signal.SIGUSR2, lambda *_: late.close())
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    listener = socket.create_server(("::", 9000), family=socket.AF_INET6, dualstack_ipv6=True)
    print("listening", flush=True)
    while True:
        threading.Thread(target=echo, args=listener.accept()[:1]).start()


def echo(s):
    with s:
        s.sendall(describe(s).encode() + b"\n")
        while data := s.recv(1 << 16):
            s.sendall(data)


def tell(name):
    os.kill(1, getattr(signal, name))


def call(host, port, style="blocking"):
    """Prints what it sees of a connection, and the server's first line."""
    s, ready = new(host), select.epoll()
    s.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 77)
    if style == "watched":
        ready.register(s, select.EPOLLIN)
    copy = s.dup() if style == "copied" else None
    s.setblocking(style in ("blocking", "copied"))
    if (failure := s.connect_ex((host, int(port)))) not in (0, errno.EINPROGRESS):
        sys.exit(errno.errorcode[failure])
    assert os.get_blocking(s.fileno()) == s.getblocking() and not s.get_inheritable()
    if style != "watched":
        ready.register(s, select.EPOLLIN)
    if not ready.poll(20):
        sys.exit("timed out")
    line = (copy or s).recv(200).decode()
    options = [s.getsockopt(socket.IPPROTO_TCP, o) for o in (socket.TCP_KEEPIDLE, socket.TCP_NODELAY)]
    assert options + [s.getsockopt(socket.IPPROTO_IP, socket.IP_TOS)] == [77, 0, 0], options
    print(describe(s), "|", line, end="")


def hold(host, port):
    s = socket.create_connection((host, int(port)))
    print(kind(s), flush=True)
    try:
        while data := s.recv(200):
            print(data.decode(), end="", flush=True)
    except OSError as e:
        print(errno.errorcode[e.errno])
    print("ended")


def storm(host, port):
    """Makes many connections at once under a fast timer, and checks every byte."""
    interrupt_often()
    kinds = []

    def one():
        for _ in range(25):
            with socket.create_connection((host, int(port)), timeout=60) as s, s.makefile("rb") as lines:
                theirs, data = lines.readline().split()[0].decode(), os.urandom(20000)
                s.sendall(data)
                s.shutdown(socket.SHUT_WR)
                assert lines.read() == data and theirs == kind(s)
                kinds.append(theirs)

    threads = [threading.Thread(target=one) for _ in range(3)]
    [t.start() for t in threads], one(), [t.join() for t in threads]
    signal.setitimer(signal.ITIMER_REAL, 0)
    print(len(kinds), "mostly", max(kinds, key=kinds.count))


def serve_late(port, clients):
    """Lets its short queue overflow for longer than the shim takes to look for abandoned connections."""
    listener = socket.create_server(("", int(port)), backlog=1)
    print("listening", flush=True)
    select.select([listener], [], [])
    time.sleep(2.5)
    listener.listen(int(clients))
    for _ in range(int(clients)):
        threading.Thread(target=echo, args=listener.accept()[:1]).start()


def crowd(host, port, clients):
    """Connects many times at once, and prints how many of the connections carried their bytes."""
    served = []

    def one():
        with socket.create_connection((host, int(port)), timeout=120) as s, s.makefile("rb") as lines:
            s.sendall(b"hello\n")
            if lines.readline().split()[0].decode() == kind(s) and lines.readline() == b"hello\n":
                served.append(s)

    threads = [threading.Thread(target=one) for _ in range(int(clients))]
    [t.start() for t in threads], [t.join() for t in threads]
    print(len(served))


def outcome(action):
    try:
        action()
        return "done"
    except OSError as e:
        return errno.errorcode.get(e.errno, "timeout")


def disconnect(s):
    libc.connect(s.fileno(), struct.pack("H14x", socket.AF_UNSPEC), 16)
    return outcome(s.getpeername) != "done"


def misuse(s, own_port, targets):
    """Tries to make other connections with a direct socket, and prints how many it made."""
    s.settimeout(1)
    outcome(lambda: s.setsockopt(socket.SOL_SOCKET, SO_LOCK_FILTER, 0))
    outcome(lambda: s.setsockopt(socket.SOL_SOCKET, SO_DETACH_FILTER, 0))
    made = 0
    for target in targets:
        address = (target.split(":")[0], int(target.split(":")[1]))
        for name, action in ("connect", lambda: s.connect(address)), ("fast open", lambda: s.sendto(b"fast", socket.MSG_FASTOPEN, address)):
            was_free = disconnect(s)
            print(name, target, outcome(action))
            time.sleep(0.1)
            made += was_free and outcome(s.getpeername) == "done"
    disconnect(s)
    outcome(lambda: s.bind(("", int(own_port))))
    listening = outcome(s.listen)
    # The host's side of the test calls at this port.
    sys.stdout.write(f"listen {listening}" + (f", listening at {s.getsockname()[1]}\n" if listening == "done" else "\n"))
    sys.stdout.flush()
    if listening == "done":
        s.settimeout(3)
        made += outcome(s.accept) == "done"
    print("connections", made)


def direct_socket(host, port):
    while kind(s := socket.create_connection((host, int(port)))) != "direct":
        s.close()
    return s


def misuse_own(host, port, own_port, *targets):
    print("io_uring", libc.syscall(425, 1, bytes(120)), errno.errorcode[ctypes.get_errno()])
    misuse(direct_socket(host, port), own_port, targets)


def give(host, port):
    s = direct_socket(host, port)
    with socket.socket(socket.AF_UNIX) as holder:
        holder.connect("/shared/holder")
        socket.send_fds(holder, [b"."], [s.fileno()])


def misuse_given(own_port, *targets):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("/shared/holder")
        listener.listen()
        print("waiting", flush=True)
        fds = socket.recv_fds(listener.accept()[0], 1, 1)[1]
    misuse(socket.socket(fileno=fds[0]), own_port, targets)


globals()[sys.argv[1]](*sys.argv[2:])
