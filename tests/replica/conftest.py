"""Destinations for replica tests. Every client gets dummy keys and a loopback endpoint."""

import itertools
import os
import secrets
import socket

import pytest

import cowfs
from cowfs_store.replica.location import open_backend
from cowfs_store.replica.vault import Vault


@pytest.fixture
def closed_endpoint():
    """A loopback address that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(autouse=True)
def no_real_cloud(monkeypatch, closed_endpoint):
    """Hide the user's cloud settings, and point every metadata service at loopback."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name in ("AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT"):
        monkeypatch.setenv(name, closed_endpoint)
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, closed_endpoint.removeprefix("http://"))


@pytest.fixture(scope="session")
def s3_admin():
    """A boto3 client of the test server, for what cowfs itself never does."""
    if "COWFS_TEST_S3_ENDPOINT" not in os.environ:
        pytest.fail("S3 tests need their server: run `make test-s3`.", pytrace=False)
    import boto3
    from botocore.config import Config

    return boto3.client(
        "s3",
        endpoint_url=os.environ["COWFS_TEST_S3_ENDPOINT"],
        aws_access_key_id=os.environ["COWFS_TEST_S3_KEY"],
        aws_secret_access_key=os.environ["COWFS_TEST_S3_SECRET"],
        region_name="us-east-1",
        config=Config(proxies={}, defaults_mode="legacy"),
    )


def _new_bucket(s3_admin, **options):
    name = f"cowfs-{secrets.token_hex(4)}"
    s3_admin.create_bucket(Bucket=name, **options)
    # One of a new server's first writes stalls for many seconds while it allocates volumes.
    for number in range(20):
        s3_admin.put_object(Bucket=name, Key=f"warm-up/{number}", Body=bytes(4096))
    return name


@pytest.fixture(scope="session")
def plain_bucket(s3_admin):
    return _new_bucket(s3_admin)


@pytest.fixture(scope="session")
def locked_bucket(s3_admin):
    name = _new_bucket(s3_admin, ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}
    s3_admin.put_object_lock_configuration(
        Bucket=name, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )
    return name


@pytest.fixture
def url_in(s3_admin, no_real_cloud, monkeypatch):
    """Makes the URL of a fresh prefix in a bucket. The server's keys are in the environment."""
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", os.environ["COWFS_TEST_S3_KEY"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", os.environ["COWFS_TEST_S3_SECRET"])
    endpoint = os.environ["COWFS_TEST_S3_ENDPOINT"]
    return lambda bucket: f"s3://{bucket}/{secrets.token_hex(4)}?endpoint={endpoint}"


@pytest.fixture
def s3_url(url_in, plain_bucket):
    return url_in(plain_bucket)


@pytest.fixture
def locked_s3_url(url_in, locked_bucket):
    return url_in(locked_bucket)


@pytest.fixture
def folder_url(tmp_path):
    return str(tmp_path / "replica")


@pytest.fixture(
    params=[
        pytest.param("folder_url", id="folder"),
        pytest.param("s3_url", id="s3", marks=pytest.mark.s3),
        pytest.param("locked_s3_url", id="locked-s3", marks=pytest.mark.s3),
    ]
)
def replica_url(request):
    """An unused destination of each kind."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def backend(replica_url):
    backend = open_backend(replica_url)
    backend.prepare()
    return backend


@pytest.fixture
def key_file(tmp_path):
    (tmp_path / "key").write_text("correct horse\n")
    return tmp_path / "key"


@pytest.fixture
def add_replica(key_file):
    """Adds an encrypted replica whose key is cheap to unwrap."""

    def add(workspace, url, name="backup", **options):
        Vault.init(open_backend(url), passphrase="correct horse", cost=4)
        return workspace.replicas.add(name, url, key_file=key_file, **options)

    return add


@pytest.fixture
def clone(tmp_path, key_file):
    """Clones as another machine would: into a new store."""
    numbers = itertools.count()

    def make(url, **options):
        number = next(numbers)
        folder, store = tmp_path / f"clone-{number}", tmp_path / f"store-{number}"
        return cowfs.Workspace.clone(url, folder, store=store, key_file=key_file, **options)

    return make


@pytest.fixture
def stored():
    """The sizes of a replica's objects, by name."""
    return lambda url, kind="": {entry.name: entry.size for entry in open_backend(url).list(kind)}


@pytest.fixture
def spoil():
    """Flips a bit in the middle of a file."""

    def flip(path):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)

    return flip
