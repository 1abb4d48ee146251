"""Sockets and pipes that were opened before a fork: samples get the right data, or are refused by name."""

import pytest
from marks import needs
from scripts import run_script

PRELUDE = """
    import asyncio, ctypes, multiprocessing, os, socket, subprocess, sys, threading, time
    import isolate
    from ways import load, protected

    SERVER = '''
    import socketserver, sys, threading
    class Doubler(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                if line.startswith(b"bye"):
                    return
                self.wfile.write(b"%07d\\\\n" % (2 * int(line)))
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Doubler)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_address[1], flush=True)
    sys.stdin.read()
    '''
    DOUBLER = "import sys\\nfor line in sys.stdin: print('%07d' % (2 * int(line)), flush=True)"

    def child(code):
        return subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def serve():
        serve.process = child(SERVER)
        return "127.0.0.1", int(serve.process.stdout.readline())

    def ask(connection, number):
        connection.sendall(b"%d\\n" % number)
        return int(connection.recv(8))
"""
CLIENTS = {
    "socket": """
        class Data:
            def __init__(self, address): self.connection = socket.create_connection(address)
            def __getitem__(self, index): return ask(self.connection, index)
    """,
    "descriptor in C, with the GIL held": """
        class Data:
            def __init__(self, address): self.descriptor = socket.create_connection(address).detach()
            def __getitem__(self, index):
                libc, answer, request = ctypes.PyDLL(None), ctypes.create_string_buffer(8), b"%d\\n" % index
                libc.write(self.descriptor, request, len(request))
                if libc.read(self.descriptor, answer, 8) != 8:
                    raise ConnectionError("no answer")
                return int(answer.raw)
    """,
    "errors swallowed": """
        class Data:
            def __init__(self, address): self.connection = socket.create_connection(address, timeout=100)
            def __getitem__(self, index):
                try:
                    return ask(self.connection, index)
                except Exception:
                    return -1
    """,
    "child process": """
        class Data:
            def __init__(self, address): self.decoder = child(DOUBLER)
            def __getitem__(self, index):
                self.decoder.stdin.write(b"%d\\n" % index)
                return int(self.decoder.stdout.readline())
    """,
    "event loop": """
        class Data:
            def __init__(self, address):
                self.loop = asyncio.new_event_loop()
                self.streams = self.loop.run_until_complete(asyncio.open_connection(*address))
            def __getitem__(self, index):
                self.streams[1].write(b"%d\\n" % index)
                return int(self.loop.run_until_complete(self.streams[0].readline()))
    """,
}
DOUBLES = str([2 * index for index in range(8)])
FRESH = "It works in a fresh interpreter"


def test_without_isolate_one_process_takes_the_answer_to_another(tmp_path):
    script = """
        connection = socket.create_connection(serve())
        if not os.fork():
            connection.sendall(b"5\\n")
            os._exit(0)
        os.wait()
        print(ask(connection, 1))
    """
    assert run_script(tmp_path, PRELUDE, script).stdout == "10\n"


@pytest.mark.parametrize(
    ("client", "way"),
    [
        *((client, "forks") for client in CLIENTS),
        ("socket", "threads"),
        pytest.param("child process", "loader", marks=needs("torch")),
    ],
)
def test_each_process_gets_its_own_and_the_trainers_stays_in_step(client, way, tmp_path):
    script = """
        if __name__ == "__main__":
            data = protected(Data)(serve())
            print(load(data, 8))
            os.environ["ISOLATE"] = "off"
            print(data[50])
    """
    done = run_script(tmp_path, PRELUDE, CLIENTS[client], script, words=[way])
    assert done.stdout == f"{DOUBLES}\n100\n"
    assert done.stderr.count(FRESH) == done.stderr.count("would share") == 1


@pytest.mark.parametrize("way", ["alone", pytest.param("loader 0", marks=needs("torch"))])
def test_the_trainers_own_calls_use_its_very_connection(way, tmp_path):
    script = """
        train = protected(Data)(serve())
        print(load(train, 8))
        validation = protected(Data)(serve())
        validation.connection = train.connection
        print(load(validation, 8), load(train, 8), ask(train.connection, 50))
    """
    done = run_script(tmp_path, PRELUDE, CLIENTS["socket"], script, words=[way])
    assert done.stdout == f"{DOUBLES}\n{DOUBLES} {DOUBLES} 100\n"
    assert (done.stderr.count("That sandbox now has it"), done.stderr.count(FRESH)) == (1, 0)


@needs("torch")
def test_one_worker_has_a_connection_from_pass_to_pass_and_each_keeps_that_of_worker_init_fn(tmp_path):
    script = """
        import torch, warnings
        def connect(worker):
            torch.utils.data.get_worker_info().dataset.connection = socket.create_connection(address)

        if __name__ == "__main__":
            address = serve()
            loader = isolate.DataLoader(Data(address), None, sampler=range(8), num_workers=1)
            print(next(iter(loader)), list(loader))
            warnings.filterwarnings("error", "isolate: Data.*That sandbox now")
            import run_logs
            run_logs.start_new_run()
            given = {"sampler": range(8), "num_workers": 2, "worker_init_fn": connect}
            print(list(torch.utils.data.DataLoader(isolate.sandboxed(Data)(address), None, **given)))
    """
    done = run_script(tmp_path, PRELUDE, CLIENTS["socket"], script)
    assert (done.stdout, done.stderr.count(FRESH)) == (f"0 {DOUBLES}\n{DOUBLES}\n", 0)


def test_threads_do_not_share_a_bare_pipe_of_multiprocessing(tmp_path):
    script = """
        def double(end):
            while True:
                end.send(2 * end.recv())

        class Data:
            def __init__(self):
                self.end, theirs = multiprocessing.Pipe()
                multiprocessing.get_context("fork").Process(target=double, args=[theirs], daemon=True).start()
            def __getitem__(self, index):
                self.end.send(index)
                return self.end.recv()

        if __name__ == "__main__":
            data = protected(Data)()
            print(data[1])
            try:
                print(load(data, 1))
            except isolate.SandboxError as error:
                print("refused" if "self.end.recv()" in str(error) else error)
    """
    assert run_script(tmp_path, PRELUDE, script, words=["threads"]).stdout == "2\nrefused\n"


def test_a_pool_that_checks_its_idle_connection_opens_another_in_the_fork(tmp_path):
    script = """
        import select
        class Data:
            def __init__(self, address): self.address, self.idle = address, socket.create_connection(address)
            def __getitem__(self, index):
                if select.select([self.idle], [], [], 0)[0]:
                    self.idle.sendall(b"bye\\n")
                    self.idle.close()
                    self.idle = socket.create_connection(self.address)
                return ask(self.idle, index)

        data = protected(Data)(serve())
        print(load(data, 8), ask(data.idle, 50))
    """
    done = run_script(tmp_path, PRELUDE, script, words=["forks"])
    assert (done.stdout, done.stderr) == (f"{DOUBLES} 100\n", "")


LATE = {
    "attribute": "data.connection = socket.create_connection(address)",
    "global": "CONNECTION = socket.create_connection(address)",
}
OPENED_LATE = """
    CONNECTION = None
    class Data:
        connection = None
        def __getitem__(self, index):
            if index < 0:
                ctypes.string_at(0)
            return ask(self.connection or CONNECTION, index)

    if __name__ == "__main__":
        address = serve()
        data = protected(Data, **eval(sys.argv[2]))()
        {}
"""


@pytest.mark.parametrize("place", LATE)
def test_what_no_fresh_interpreter_can_open_serves_one_sandbox_and_is_refused_to_the_next(place, tmp_path):
    script = f"""{OPENED_LATE.format(LATE[place])}
        print(load(data, 8, "alone"))
        try:
            load(data, 1, "threads")
        except isolate.SandboxError as error:
            print(error)
        print(data[50])
    """
    done = run_script(tmp_path, PRELUDE, script, words=["alone", "{}"])
    first, *refusal, last = done.stdout.splitlines()
    assert (first, last) == (DOUBLES, "100")
    assert refusal[0].startswith("Data[0] uses the connection to 127.0.0.1 port ")
    assert "connection.recv(8)" in refusal[1]
    assert "setup=" in refusal[-1]
    assert done.stderr.count("That sandbox now has it") == 1


def test_a_loan_passes_on_after_a_crash_and_after_a_thread_has_ended(tmp_path):
    script = f"""{OPENED_LATE.format(LATE["attribute"])}
        print(load(data, 1, "threads"), data[1], data[-1], data[2])
    """
    options = '{"start": "fork", "on_crash": lambda failure: "bad"}'
    assert run_script(tmp_path, PRELUDE, script, words=["alone", options]).stdout == "[0] 2 bad 4\n"


def test_a_loan_does_not_pass_on_with_an_answer_unread(tmp_path):
    script = """
        import select
        connection = socket.create_connection(serve())

        @isolate.sandboxed(start="fork", on_crash=lambda failure: "bad")
        def double(number):
            if number == 3:
                connection.sendall(b"3\\n")
                select.select([connection], [], [])
                ctypes.string_at(0)
            return ask(connection, number)

        print(double(1))
        try:
            print(double(3), double(4))
        except isolate.SandboxError as error:
            print("refused" if "middle of its data" in str(error) else error)
    """
    assert run_script(tmp_path, PRELUDE, script).stdout == "2\nrefused\n"


def test_with_no_retries_it_is_refused_and_setup_is_the_way_out(tmp_path):
    script = """
        address = serve()
        try:
            isolate.sandboxed(Data(address), retries=0)[1]
        except isolate.SandboxError as error:
            print("retries=0" in str(error))
        print(load(isolate.sandboxed(Data(address), retries=0, setup=lambda data: data.__init__(address)), 8))
    """
    done = run_script(tmp_path, PRELUDE, CLIENTS["socket"], script, words=["forks"])
    assert (done.stdout, done.stderr) == (f"True\n{DOUBLES}\n", "")


def test_a_stream_that_outruns_its_inherited_buffer_goes_on_and_no_sample_comes_twice(tmp_path):
    script = """
        @isolate.sandboxed
        class Frames:
            def __init__(self):
                code = "import os; os.write(1, b''.join(b'%d\\\\n' % n for n in range(3000)))"
                self.decoder = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
                self.decoder.stdout.readline()
            def __iter__(self):
                return map(int, self.decoder.stdout)
            def __getitem__(self, index):
                return int(self.decoder.stdout.readline())

        if __name__ == "__main__":
            print(list(Frames()) == list(range(1, 3000)))
            frames, given = Frames(), []
            try:
                given.extend(frames[index] for index in range(2999))
            except isolate.SandboxError as error:
                assert "from its buffer" in str(error)
            print(given == list(range(1, len(given) + 1)))
    """
    assert run_script(tmp_path, PRELUDE, script).stdout == "True\nTrue\n"


@pytest.mark.parametrize("way", ["forks", pytest.param("loader", marks=needs("torch"))])
def test_a_dataset_that_only_writes_goes_on_working(way, tmp_path):
    script = """
        listener = socket.create_server(("127.0.0.1", 0))
        sink = socket.socket(type=socket.SOCK_DGRAM)
        sink.bind(("127.0.0.1", 0))

        class Data:
            def __init__(self):
                self.log = socket.create_connection(listener.getsockname())
                self.metrics = socket.socket(type=socket.SOCK_DGRAM)
                self.metrics.connect(sink.getsockname())
                self.counter = child("import sys; print(len(sys.stdin.buffer.read()))")
                self.queue = multiprocessing.Queue()
            def __getitem__(self, index):
                self.log.sendall(b"%d" % index)
                self.metrics.send(b"a")
                self.metrics.send(b"b")
                with open(self.counter.stdin.fileno(), "wb", closefd=False) as pipe:
                    pipe.write(bytes(1 << 20))
                self.queue.put(index)
                return os.getpid()

        data = protected(Data)()
        assert len(set(load(data, 8))) == 2
        print(sorted(listener.accept()[0].recv(8, socket.MSG_WAITALL).decode()) == list("01234567"))
        print({sink.recv(8) for _ in range(16)} == {b"a", b"b"}, int(data.counter.communicate()[0]) >> 20)
        print(sorted(data.queue.get() for _ in range(8)) == list(range(8)))
    """
    done = run_script(tmp_path, PRELUDE, script, words=[way])
    assert (done.stdout, done.stderr) == ("True\nTrue 8\nTrue\n", "")


def test_samples_may_read_from_multiprocessings_own_pipes(tmp_path):
    script = """
        jobs, (ours, theirs) = multiprocessing.SimpleQueue(), multiprocessing.Pipe()

        class Data:
            def __getitem__(self, index):
                assert multiprocessing.parent_process().is_alive()
                theirs.send(index)
                return jobs.get()

        for job in range(8):
            jobs.put(job)
        print(sorted(load(protected(Data)(), 8)) == sorted(ours.recv() for _ in range(8)) == list(range(8)))
    """
    done = run_script(tmp_path, PRELUDE, script, words=["forks"])
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_many_idle_sockets_cost_the_samples_no_descriptors(tmp_path):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        socket.setdefaulttimeout(5)
        pairs = [socket.socketpair() for _ in range(100)]
        pairs[0][0].setblocking(True)
        opened = isolate.sandboxed(lambda: len([open(os.devnull) for _ in range(20)]))()
        print(opened, os.get_blocking(pairs[0][0].fileno()))
    """
    done = run_script(tmp_path, PRELUDE, script)
    assert (done.stdout, done.stderr) == ("20 True\n", "")


def test_what_a_librarys_fork_hook_opens_is_the_forks_own(tmp_path):
    script = """
        address, connections = serve(), []
        os.register_at_fork(after_in_child=lambda: connections.append(socket.create_connection(address)))
        print(isolate.sandboxed(lambda: ask(connections[-1], 4), retries=0)())
    """
    assert run_script(tmp_path, PRELUDE, script).stdout == "8\n"
