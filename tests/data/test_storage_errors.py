"""Transient server failures are retried, permanent ones are not, and neither logs credentials."""

import datetime
import logging
import ssl
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from wbgan_dist.data import storage
from wbgan_dist.system.errors import UserError

pytestmark = pytest.mark.usefixtures("cache")

SIGNED_PATH = "/signed?key=a%2Fb%3Ac%7E&signature=x%2By%3D"


class StatusHandler(BaseHTTPRequestHandler):
    """Answer `…/NNN` with that status, and redirect `/redirect` to SIGNED_PATH and `/loop` to itself."""

    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        name = self.path.partition("?")[0].rpartition("/")[2]
        location = {"redirect": SIGNED_PATH, "loop": "/loop"}.get(name)
        if name == "bucket":  # after HTTP 400 for an object, s3fs asks about its bucket
            self.send_response(400)
        elif name == "signed":
            self.send_response(200 if self.path == SIGNED_PATH else 403)
        else:
            self.send_response(302 if location else int(name))
        if location:
            self.send_header("Location", location)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"ok" if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def status_server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), StatusHandler) as server:
        server.requests, server.address = [], f"127.0.0.1:{server.server_port}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{server.address}")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def get_error(operation, url):
    with pytest.raises(UserError) as caught:
        operation(url)
    assert "hush" not in "".join(traceback.format_exception(caught.value))
    return caught.value


@pytest.mark.parametrize("operation", [storage.read_bytes, storage.get_file_signature])
def test_failed_request_logs_no_credentials_and_has_no_nested_retries(status_server, caplog, operation):
    caplog.set_level(logging.DEBUG)
    error = get_error(operation, f"http://me:hush@{status_server.address}/503?signature=hush")
    assert isinstance(error, storage.OutageError)
    assert "hush" not in caplog.text and "Basic" not in caplog.text
    assert [method for method, _ in status_server.requests].count("GET") == 1 + len(storage.RETRY_DELAYS)


def test_redirect_keeps_signature_encoding(status_server):
    assert storage.read_bytes(f"http://{status_server.address}/redirect") == b"ok"


@pytest.mark.parametrize("prefix", ["http://me:hush@{}", "s3://key:hush@bucket"])
@pytest.mark.parametrize(("status", "is_retried"), [(400, False), (410, False), (501, False), (429, True)])
def test_only_transient_statuses_are_retried(status_server, prefix, status, is_retried):
    error = get_error(storage.read_bytes, f"{prefix.format(status_server.address)}/{status}")
    assert isinstance(error, storage.OutageError) == is_retried


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://key:hush@no bucket!/a.tar", "bucket.* is not valid"),
        ("http://me:hush@127.0.0.1:99999/a.tar", "not a valid URL"),
        ("http://me:hush@{}/loop", "redirects"),
    ],
)
def test_invalid_address_is_not_retried(status_server, url, message):
    with pytest.raises(UserError, match=message):
        storage.read_bytes(url.format(status_server.address))


@pytest.mark.parametrize("url", ["https://me:hush@{}/200", "s3://key:hush@bucket/200"])
def test_untrusted_certificate_is_not_retried(status_server, tmp_path, monkeypatch, url):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name.from_rfc4514_string("CN=127.0.0.1")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + datetime.timedelta(1))
    pem = serialization.Encoding.PEM
    (tmp_path / "server.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        + builder.sign(key, hashes.SHA256()).public_bytes(pem)
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem")
    status_server.socket = context.wrap_socket(status_server.socket, server_side=True)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://{status_server.address}")
    error = get_error(storage.read_bytes, url.format(status_server.address))
    assert "certificate" in str(error) and not isinstance(error, storage.OutageError)
