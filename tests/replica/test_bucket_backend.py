import socket
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from cowfs_store.replica import errors
from cowfs_store.replica.address import BucketAddress
from cowfs_store.replica.bucket import Limits
from cowfs_store.replica.location import local_folder, open_backend
from cowfs_store.replica.vault import Vault

SECRET = "c2VjcmV0c2VjcmV0"
IMPATIENT = Limits(timeout=0.3, transfer_timeout=0.3, retries=1, retry_for=1)


@pytest.fixture
def keys(monkeypatch):
    for name in (
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "GOOGLE_BEARER_TOKEN",
        "AZURE_STORAGE_ACCOUNT_KEY",
    ):
        monkeypatch.setenv(name, SECRET)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")


@pytest.fixture
def scripted():
    """A loopback server that gives the `answers` in turn. A status of None hangs up."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = server.answers.pop(0)
            if status is None:
                return
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", '"1"')
            self.end_headers()
            self.wfile.write(body.encode())

        do_PUT = do_GET

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def everything_shown(error):
    return "".join(traceback.format_exception(error)) + error.hint + repr(error.__context__)


def every_call(backend):
    return [
        lambda: backend.get("x"),
        lambda: backend.get_range("x", 0, 1),
        lambda: backend.put("x", b"1"),
        lambda: list(backend.list()),
        lambda: backend.delete("x"),
    ]


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:{}@bucket/x",
        "s3://key:{}/more@bucket/x",
        "s3://key:{}/x",
        "s3://bucket?secret_access_key={}",
        "s3://bucket?{}",
        "s3://bucket#{}",
        "s3://bucket?credentials={}",
        "s3://bucket?endpoint=http://key:{}%40127.0.0.1",
        "az://box?endpoint=http://127.0.0.1/%3Fsig={}",
        "az://box?sig={}",
        "ftp://bucket/{}",
        "s3:/bucket/{}",
        "s3://bucket/../{}",
        "s3://bucket?endpoint=127.0.0.1:9000",
        "s3://bucket?endpoint=http://127.0.0.1:99999",
        "s3://",
        "",
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(errors.BadLocation) as caught:
        open_backend(url.format(SECRET))
    assert SECRET not in everything_shown(caught.value)


def test_folders_are_told_from_buckets():
    assert local_folder("file:///backups/my%20work") == Path("/backups/my work")
    assert local_folder("me@home: café") == Path.cwd() / "me@home: café"
    assert local_folder("s3://bucket") is None


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_ambient_credentials_need_opting_in(scheme, closed_endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "half-a-pair")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")
    url = f"{scheme}://bucket?endpoint={closed_endpoint}"
    with pytest.raises(errors.MissingCredentials) as caught:
        open_backend(url)
    assert "credentials=ambient" in caught.value.hint
    assert open_backend(f"{url}&credentials=ambient").location.startswith(url)


def test_the_url_overrides_the_environment(keys, scripted, closed_endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", closed_endpoint)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", closed_endpoint)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "far")
    settings = BucketAddress.parse("s3://bucket").client_settings()
    assert (settings["endpoint"], settings["region"]) == (closed_endpoint, "far")
    assert BucketAddress.parse("s3://bucket?region=near").client_settings()["region"] == "near"
    scripted.answers = [(200, "hello")]
    assert open_backend(f"s3://bucket?endpoint={scripted.endpoint}").get("x") == b"hello"


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_server_that_quotes_the_key_is_not_quoted(scheme, keys, scripted):
    scripted.answers = [(403, f"<Error><Code>Denied</Code><Key>{SECRET}</Key></Error>")]
    backend = open_backend(f"{scheme}://bucket?endpoint={scripted.endpoint}")
    with pytest.raises(errors.AccessDenied, match="403 Denied") as caught:
        backend.get("x")
    assert SECRET not in everything_shown(caught.value) + repr(backend)


def test_a_key_saved_with_a_line_ending_is_refused_by_name(keys, closed_endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", f"{SECRET}\r")
    with pytest.raises(errors.MissingCredentials, match="AWS_ACCESS_KEY_ID") as caught:
        open_backend(f"s3://bucket?endpoint={closed_endpoint}")
    assert SECRET not in everything_shown(caught.value)


def test_a_failing_server_is_retried_only_so_often(keys, scripted):
    backend = open_backend(f"s3://bucket?endpoint={scripted.endpoint}", Limits(retries=1))
    scripted.answers = [(503, ""), (200, "hello"), (503, ""), (503, ""), (200, "late")]
    assert backend.get("x") == b"hello"
    with pytest.raises(errors.Unreachable, match="503"):
        backend.get("x")


def test_a_put_that_was_cut_off_is_repeated(keys, scripted):
    scripted.answers = [(None, ""), (503, ""), (200, "")]
    open_backend(f"s3://bucket?endpoint={scripted.endpoint}").put("x", b"1")
    assert scripted.answers == []


def test_a_rival_write_that_never_landed_does_not_count_as_stored(keys, scripted):
    scripted.answers = [(409, ""), (404, "")]
    backend = open_backend(f"s3://bucket?endpoint={scripted.endpoint}", Limits(retries=0))
    with pytest.raises(errors.Unreachable, match="Another machine"):
        backend.put("x", b"1")


def test_a_server_that_is_down_is_unreachable(keys, closed_endpoint):
    for call in every_call(open_backend(f"s3://bucket?endpoint={closed_endpoint}", IMPATIENT)):
        with pytest.raises(errors.Unreachable, match="refused"):
            call()


@pytest.mark.timeout(30)
def test_a_server_that_never_answers_does_not_hang_the_caller(keys):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"s3://bucket?endpoint=http://127.0.0.1:{silent.getsockname()[1]}"
        for call in every_call(open_backend(url, Limits(timeout=0.1, retries=0))):
            with pytest.raises(errors.Unreachable, match="in time"):
                call()


def test_obstore_is_not_imported_until_a_bucket_is_used():
    code = "import sys, cowfs_store.replica.location; sys.exit('obstore' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.s3
def test_a_missing_bucket_is_named_and_not_created(url_in, s3_admin):
    backend = open_backend(url_in("no-such-bucket"))
    for call in (Vault.open, lambda backend: Vault.init(backend, encrypt=False)):
        with pytest.raises(errors.MissingBucket, match="no-such-bucket"):
            call(backend)
    with pytest.raises(errors.MissingBucket):
        list(backend.list())
    assert "no-such-bucket" not in [found["Name"] for found in s3_admin.list_buckets()["Buckets"]]


@pytest.mark.s3
def test_a_wrong_secret_is_denied(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    for call in every_call(open_backend(s3_url)):
        with pytest.raises(errors.AccessDenied) as caught:
            call()
        assert SECRET not in everything_shown(caught.value)


@pytest.mark.s3
def test_a_listing_goes_past_its_first_page(s3_url):
    backend, names = open_backend(s3_url), [f"many/{number:04}" for number in range(1010)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: backend.put(name, b""), names))
    assert sorted(entry.name for entry in backend.list("many")) == names


@pytest.mark.s3
def test_a_locked_bucket_retains_what_was_deleted(locked_s3_url, s3_admin):
    address, backend = BucketAddress.parse(locked_s3_url), open_backend(locked_s3_url)
    backend.put("x", b"kept")
    where = {"Bucket": address.bucket, "Key": f"{address.prefix}/x"}
    version = s3_admin.head_object(**where)["VersionId"]
    backend.delete("x")
    retained = s3_admin.get_object(**where, VersionId=version)
    assert (retained["ObjectLockMode"], retained["Body"].read()) == ("COMPLIANCE", b"kept")
