"""A TCP proxy on loopback, between a client and a test's own server, that can lose what passes through it."""

import contextlib
import socket
import threading


class Proxy:
    def __init__(self, server_port):
        self._server_port = server_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.drops_request = self.drops_reply = lambda request: False
        self.dropped = 0
        self.rewrite = lambda request: request
        self.answer = lambda request: None

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._server_port))
                doomed = threading.Event()
                for direction in (self._requests, self._replies):
                    threading.Thread(target=self._carry, args=(direction, client, server, doomed), daemon=True).start()

    def _carry(self, direction, client, server, doomed):
        with contextlib.suppress(OSError):
            direction(client, server, doomed)
        for end in (client, server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def _requests(self, client, server, doomed):
        while data := client.recv(2**16):
            if self.drops_request(data):
                self.dropped += 1
                return
            if self.drops_reply(data):
                doomed.set()
            if reply := self.answer(data):
                client.sendall(reply)
                while client.recv(2**16):  # the rest of the request
                    pass
                return
            server.sendall(self.rewrite(data))

    def _replies(self, client, server, doomed):
        while data := server.recv(2**16):
            if doomed.is_set() and not data.startswith(b"HTTP/1.1 100"):
                self.dropped += 1
                return
            client.sendall(data)
