"""The benchmark's MPI program, and the means by which mpirun starts it on the other host."""
import json, socket, subprocess, sys, time

PORT = 5500


def daemon():
    """Stands in for sshd."""
    with socket.create_server(("", PORT)) as listener:
        while True:
            with listener.accept()[0] as client, client.makefile() as lines:
                subprocess.run(lines.readline(), shell=True, stdin=subprocess.DEVNULL)


def rsh(host, *command):
    with socket.create_connection((host, PORT)) as server:
        server.sendall(" ".join(command).encode() + b"\n")
        server.recv(1)


def measure(seconds):
    """Prints the microseconds that one round of each load takes."""
    from array import array
    from mpi4py import MPI

    world, results = MPI.COMM_WORLD, {}
    other = 1 - world.rank

    def ping_pong(data, _):
        for step in (world.Send, world.Recv)[:: 1 if world.rank == 0 else -1]:
            step(data, other)

    def allreduce(data, result):
        world.Allreduce(data, result)

    for name, load in ("Ping-pong", ping_pong), ("Allreduce", allreduce):
        for label, size in ("8 bytes", 8), ("4 MiB", 4 << 20):
            buffers = array("d", bytes(size)), array("d", bytes(size))

            def repeat(count):
                began = time.perf_counter()
                for _ in range(count):
                    load(*buffers)
                return (time.perf_counter() - began) / count

            repeat(3)
            count = world.bcast(max(3, int(float(seconds) / repeat(3))))
            results[f"{name} of {label}"] = repeat(count) * 1e6
    if world.rank == 0:
        print(json.dumps(results))


globals()[sys.argv[1]](*sys.argv[2:])
