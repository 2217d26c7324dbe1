"""Encrypted pushes and clones beside restic, on one tree and one kind of destination.

With COWFS_BENCH_S3 set to `http://127.0.0.1:PORT/BUCKET` and the AWS keys in the environment,
both tools use that bucket in place of a folder.
"""

import os
import secrets
import shlex
from itertools import count
from pathlib import Path

import cowfs
from benchmarks.harness import Bench, file_name, in_turn, sh, timed
from cowfs import rows as tables
from cowfs.effects import journal
from cowfs_store.replica.location import open_backend
from cowfs_store.store import Store


def run(bench: Bench) -> None:
    key = key_file(bench)
    files = bench.scaled(100_000)
    tree = bench.tree(files)
    (tree / "large.bin").write_bytes(os.urandom(bench.scaled(256 << 20)))
    url, repository = destinations(bench)
    cache = bench.folder("cache")

    def restic(words: str) -> None:
        options = f"-q -r {shlex.quote(repository)} --password-file {key} --cache-dir {cache}"
        sh(f"restic {options} {words}", bench.scratch)

    edits = count()

    def edit() -> None:
        (tree / file_name(files // 2)).write_text(f"edit {next(edits)}")

    def push() -> None:
        sh("cowfs replica push", tree)

    # restic goes first, while the folder is plain, so that it does not pay for the mount.
    restic("init")
    os.sync()
    first_backup = timed(lambda: restic(f"backup {tree}"))
    edit()
    peer = timed(lambda: restic(f"backup {tree}"))

    ws = bench.mount(tree)
    ws.replicas.add("backup", url, key_file=key)
    size = f"{files:,} files and {(tree / 'large.bin').stat().st_size >> 20} MiB"
    bench.record(f"first push of {size}", timed(push), first_backup, "restic", 1)

    by_command, by_call = in_turn(3, (edit, push), (edit, ws.replicas.push))
    bench.record("push after a one-file edit, command", by_command, peer, "restic", 1 / 20)
    bench.record("push after a one-file edit, from Python", by_call, peer, "restic", 1 / 20)

    before = stored(url)
    push()
    bench.record("replica after a push with nothing new", stored(url), before, "before", 1, "B")

    def clone(source: str, flags: str = "") -> None:
        store, folder = bench.folder("store"), bench.folder("clone")
        words = f"cowfs --store {store} clone {shlex.quote(source)} {folder} --key-file {key}"
        sh(f"{words} {flags} && cat {folder / file_name(7)}", bench.scratch)

    restored = timed(lambda: restic(f"restore latest --target {bench.folder('restored')}"))
    os.sync()
    bench.record(f"full clone of {size}", timed(lambda: clone(url)), restored, "restic", 1)

    small, small_url = bench.mount(bench.tree(100)), destinations(bench)[0]
    small.replicas.add("backup", small_url, key_file=key)
    small.replicas.push()
    os.sync()  # Or the first clone would wait for the disk to take what the others wrote.
    large, little = in_turn(
        3, (None, lambda: clone(url, "--lazy")), (None, lambda: clone(small_url, "--lazy"))
    )
    bench.record(f"lazy clone to first read, {size}", large, little, "100 files", 1.25)
    _long_history(bench, small, key)


def _long_history(bench: Bench, short: cowfs.Workspace, key: Path) -> None:
    checkpoints, entries = bench.scaled(10_000), bench.scaled(100_000)
    long = bench.mount(bench.tree(100))
    with Store.open(long.store).catalogue.writing(long.id) as rows:
        last = tables.get_checkpoint(rows, tables.get_branch(rows, tables.MAIN).head)
        for _ in range(checkpoints):
            root = bytes.fromhex(last.root)
            last = tables.new_checkpoint(tables.Label(kind="side"), tables.MAIN, (last,), root)
            tables.add_checkpoint(rows, last)
        for number in range(entries):
            journal.note(rows, "acknowledged", tables.MAIN, {"reason": str(number)})
    long.replicas.add("backup", destinations(bench)[0], key_file=key)
    long.replicas.push()

    def change(ws: cowfs.Workspace) -> None:
        (ws.path / file_name(7)).write_text(secrets.token_hex())
        ws.checkpoint()

    ours, peer = in_turn(
        15, (lambda: change(long), long.replicas.push), (lambda: change(short), short.replicas.push)
    )
    history = f"{checkpoints:,} checkpoints and {entries:,} journal entries"
    bench.record(f"push of one checkpoint after {history}", ours, peer, "short history", 1.5)


def key_file(bench: Bench) -> Path:
    key = bench.folder("key")
    key.write_text(secrets.token_hex())
    return key


def destinations(bench: Bench) -> tuple[str, str]:
    """A new place for cowfs, and one for restic."""
    if not (server := os.environ.get("COWFS_BENCH_S3")):
        return str(bench.folder("replica")), str(bench.folder("restic"))
    endpoint, _, bucket = server.rpartition("/")
    prefix = secrets.token_hex(4)
    warm_up = open_backend(f"s3://{bucket}/{prefix}-warm-up?endpoint={endpoint}")
    for number in range(20):  # One of a new SeaweedFS's first writes stalls for seconds.
        warm_up.put(str(number), bytes(4096))
    return f"s3://{bucket}/{prefix}?endpoint={endpoint}", f"s3:{server}/{prefix}-restic"


def stored(url: str) -> int:
    return sum(entry.size for entry in open_backend(url).list())
