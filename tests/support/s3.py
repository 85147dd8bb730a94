"""A real S3 server (SeaweedFS) on loopback, and a proxy in front of it that counts requests and injects faults."""

import http.client
import http.server
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import obstore
from obstore.store import S3Store

WEED = shutil.which("weed", path=f"{Path(sys.prefix) / 'seaweedfs/bin'}{os.pathsep}{os.environ.get('PATH', '')}")
HOST, BUCKET, KEY, SECRET = "127.0.0.1", "checkpoints", "test-key", "test-secret"


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def client(port, retries=0):
    """Explicit credentials and an endpoint, so that nothing looks for a cloud's metadata service."""
    return S3Store(
        BUCKET,
        endpoint=f"http://{HOST}:{port}",
        access_key_id=KEY,
        secret_access_key=SECRET,
        region="us-east-1",
        client_options={"allow_http": True},
        retry_config={"max_retries": retries},
    )


def environment(port):
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
    }


@contextmanager
def seaweedfs(folder):
    """Yields the S3 port."""
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [WEED, "server", f"-dir={folder}", f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false"]
    command += ["-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-master.peers=none"]
    command += ["-volume.max=100", "-master.volumeSizeLimitMB=1024", *(f"-{k}={v}" for k, v in ports.items())]
    command += [f"-filer.localSocket={folder}/f.sock", f"-s3.localSocket={folder}/s.sock"]
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            _await_bucket(ports, folder / "log")
            yield ports["s3.port"]
        finally:
            server.kill()


def _await_bucket(ports, log):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(240):
        try:
            with suppress(urllib.error.HTTPError):  # it is there from an earlier try
                opener.open(
                    urllib.request.Request(f"http://{HOST}:{ports['filer.port']}/buckets/{BUCKET}/", method="POST")
                )
            for _ in range(2):  # once it has a volume, it holds up writes until it has been up for 15 seconds
                obstore.put(client(ports["s3.port"]), "ready", b"x" * 4096)
            return
        except (OSError, obstore.exceptions.BaseError):
            time.sleep(0.5)
    raise TimeoutError(log.read_text()[-2000:])


class Proxy(http.server.ThreadingHTTPServer):
    """``fault(method, path)`` may return "503", "cut" (in mid-reply), "403" or "reset" (unheard)."""

    request_queue_size = 256

    def __init__(self, upstream_port):
        super().__init__((HOST, 0), _Relay)
        self.upstream_port, self.port = upstream_port, self.server_address[1]
        self.fault = lambda method, path: None
        self.requests = []  # method, path, bytes sent, bytes received

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients that are stopped on purpose hang up."""

    @property
    def bytes_read(self):
        return sum(received for method, _, _, received in self.requests if method == "GET")


class Outage:
    """A proxy's ``fault`` that begins with the first request for which ``begins`` holds."""

    def __init__(self, kind, seconds, begins):
        self.kind, self.seconds, self.begins = kind, seconds, begins
        self.began, self.refused = None, 0

    def __call__(self, method, path):
        if self.began is None and self.begins(method, path):
            self.began = time.monotonic()
        elif self.began is None or time.monotonic() - self.began > self.seconds:
            return None
        self.refused += 1
        return self.kind


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            os.close(self.connection.detach())
            return
        if fault in ("503", "403"):
            self.send_response(int(fault))
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        upstream = http.client.HTTPConnection(HOST, self.server.upstream_port, timeout=120)
        upstream.request(self.command, self.path, body, dict(self.headers))  # with its Host, which is signed
        reply = upstream.getresponse()
        data = reply.read()
        upstream.close()
        self.server.requests.append((self.command, self.path, len(body), len(data)))
        self.close_connection = fault == "cut"
        if fault == "cut" and not data:
            return
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in ("transfer-encoding", "content-length", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", reply.getheader("Content-Length") or len(data))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass
