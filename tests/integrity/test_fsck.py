import errno
import os
import random

import pytest

import cowfs
from cowfs_store import packs
from cowfs_store.checksums import protect
from cowfs_store.chunks import address
from cowfs_store.database import Database
from support import cli, cli_json, reboot, sh, texts, write

CONTENT = random.Random(0).randbytes(5000)


def flip(path, offset):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def spoil(ws, digest, skip=packs.HEADER_SIZE + 10):
    at = ws._branch.store.objects.index.find(digest)
    flip(packs.pack_path(ws.store / "packs", at.pack), at.offset + skip)


def history(ws):
    """Two checkpoints that have `CONTENT`, then one that has not."""
    write(ws.path, {"dir/précieux": CONTENT, "other": "1"})
    taken = [ws.checkpoint()]
    write(ws.path, {"other": "2"})
    taken.append(ws.checkpoint())
    (ws.path / "dir/précieux").unlink()
    ws.resolve(ws.checkpoint())
    return taken


def test_fsck_names_the_damaged_file_and_its_checkpoints(plain_ws, project):
    taken = history(plain_ws)
    assert "No damage" in cli("fsck", cwd=project).stdout
    spoil(plain_ws, address(CONTENT))
    shown = cli("fsck", cwd=project, status=1).stdout
    assert "dir/précieux" in shown and taken[0].id in shown
    (problem,) = plain_ws.fsck(repair=True).problems
    assert (problem.path, set(problem.checkpoints)) == ("dir/précieux", {c.id for c in taken})
    plain_ws.purge("dir/précieux")
    assert plain_ws.fsck().ok


def test_writing_the_content_again_heals_every_checkpoint(ws, project):
    first, _ = history(ws)
    spoil(ws, address(CONTENT))
    write(project, {"anywhere": CONTENT})
    ws.rollback(first)
    assert (project / "dir/précieux").read_bytes() == CONTENT
    assert ws.fsck().ok


def test_a_rollback_to_damage_is_refused_and_reads_give_no_wrong_bytes(ws, project):
    first, _ = history(ws)
    spoil(ws, address(CONTENT))
    with pytest.raises(cowfs.Damaged, match="précieux"):
        ws.rollback(first)
    assert (project / "other").read_text() == "2"
    ws.rollback(first, force=True)
    with pytest.raises(OSError) as failure:
        (project / "dir/précieux").read_bytes()
    assert failure.value.errno == errno.EIO
    ws.rollback("@saved")
    assert os.listdir(project / "dir") == []


def test_a_rollback_away_from_a_damaged_tree_works(project):
    ws = cowfs.Workspace.init(project)
    write(project, {f"f{n}": str(n) for n in range(200)})
    good = ws.checkpoint()
    write(project, {f"new/g{n}": f"g{n}" for n in range(200)})
    bad = ws.resolve(ws.checkpoint())
    cowfs.Workspace.mount(project)
    spoil(ws, ws._branch.store.forest.node(bytes.fromhex(bad.root)).values[-2])
    (problem,) = ws.fsck().problems
    assert (problem.kind, problem.branches) == ("tree", ["main"])
    assert bad.id in problem.checkpoints
    cli("rollback", good.id, cwd=project)
    assert len(os.listdir(project)) == 200
    assert "damaged" in cli("rollback", bad.id, cwd=project, status=1).stderr


@pytest.mark.parametrize("mounted", [False, True])
def test_repair_reads_the_plain_files_afresh_when_their_tree_is_damaged(project, mounted):
    files = {f"f{n}": str(n) for n in range(200)}
    write(project, files)
    ws = cowfs.Workspace.init(project)
    leaf = ws._branch.store.forest.node(ws._branch.row().root).values[-2]
    if mounted:
        cowfs.Workspace.mount(project)
        sh("rm *; echo -n new > f0", project)
        ws.resolve(ws.checkpoint())
        reboot(ws)
        files = {"f0": "new"}
    spoil(ws, leaf)
    assert "afresh" in cli("-C", project, "fsck", "--repair", cwd="/", status=1).stdout
    cli("unmount", project, cwd="/")
    cli("checkpoint", cwd=project)
    assert texts(project) == files
    cli("gc", "--keep-last", "1", cwd=project)
    cli("fsck", cwd=project)


@pytest.mark.parametrize(
    "harm",
    [
        "rm index.mdb",
        "head -c 50000 /dev/zero | tr '\\0' x > index.mdb",
        "truncate -s 8192 index.mdb",
        "head -c 99999 /dev/zero | tr '\\0' x | dd of=index.mdb bs=4096 seek=2 conv=notrunc",
    ],
)
def test_repair_rebuilds_the_index_from_the_packs(project, store_path, harm):
    write(project, {"f": CONTENT})
    sh("cowfs run -- rm f", project)
    sh(harm, store_path)
    assert not cli_json("fsck", cwd=project, status=1)["ok"]
    assert cli_json("fsck", "--repair", cwd=project)["repairs"]
    cli("rollback", "@~1", cwd=project)
    assert (project / "f").read_bytes() == CONTENT


def test_a_live_mount_takes_up_a_rebuilt_index(ws, project):
    first, _ = history(ws)
    (ws.store / "index.mdb").unlink()
    cli("fsck", "--repair", cwd=project)
    write(project, {"later": "written after the repair"})
    ws.rollback(first)
    assert (project / "dir/précieux").read_bytes() == CONTENT
    cli("fsck", cwd=project)


def test_a_damaged_header_hides_no_later_entry(project):
    write(project, {f"f{n}": random.Random(n).randbytes(40_000) for n in range(9)} | {"a": CONTENT})
    ws = cowfs.Workspace.init(project)
    sh("rm *", project)
    ws.checkpoint()
    spoil(ws, address(CONTENT), skip=35)
    ws._branch.store.objects.index.remove(
        [digest for digest, _ in ws._branch.store.objects.index.items()]
    )
    assert [problem.path for problem in ws.fsck(repair=True).problems] == ["a"]


def test_repair_heals_from_the_plain_files(project):
    write(project, {"big": random.Random(1).randbytes(500_000)})
    ws = cowfs.Workspace.init(project)
    (pack,) = (ws.store / "packs").iterdir()
    flip(pack, 0)
    flip(pack, 300_000)
    assert {problem.kind for problem in ws.fsck().problems} == {"file", "pack"}
    assert ws.fsck(repair=True).ok


def test_repair_heals_from_a_replica_even_with_every_pack_gone(plain_ws, project, tmp_path):
    first, _ = history(plain_ws)
    cli("replica", "add", "spare", tmp_path / "spare", "--no-encrypt", cwd=project)
    cli("replica", "push", cwd=project)
    sh("rm packs/*", plain_ws.store)
    assert "from a replica" in cli("fsck", "--repair", cwd=project).stdout
    plain_ws.rollback(first)
    assert (project / "dir/précieux").read_bytes() == CONTENT


def unsealed_log(ws):
    """Synced changes that are in no checkpoint, left by a crash."""
    sh(
        "echo early > early; echo middle-of-the-log > middle-name; echo late > late; sync late",
        ws.path,
    )
    reboot(ws)
    (segment,) = ws.store.glob("branches/*/*.log")
    return segment


def test_damaged_data_in_a_log_is_named_before_and_after_it_is_sealed(ws, project):
    segment = unsealed_log(ws)
    flip(segment, segment.read_bytes().index(b"middle-of-the-log"))
    assert [problem.path for problem in ws.fsck().problems] == ["middle-name"]
    cowfs.Workspace.mount(project).resolve(ws.checkpoint())
    assert [problem.path for problem in ws.fsck().problems] == ["middle-name"]
    assert (project / "late").read_text() == "late\n"


def test_repair_salvages_a_damaged_log(ws, project):
    segment = unsealed_log(ws)
    flip(segment, segment.read_bytes().index(b"middle-name"))
    assert [problem.kind for problem in ws.fsck().problems] == ["log"]
    done = ws.fsck(repair=True)
    assert done.ok and ".damaged" in done.repairs[0]
    cowfs.Workspace.mount(project)
    assert (project / "early").read_text() == "early\n"


def test_a_damaged_catalogue_row_is_reported_and_stops_gc(plain_ws, project):
    first, _ = history(plain_ws)
    with plain_ws._branch.store.catalogue.writing() as rows:
        key = f"{plain_ws.id}/checkpoint/{first.id}".encode()
        rows.transaction.put(key.replace(b"checkpoint", b"checkpoinu"), rows.transaction.get(key))
        rows.transaction.delete(key)
    assert cli_json("fsck", cwd=project, status=1)["problems"][0]["kind"] == "catalogue"
    cli("gc", cwd=project, status=1)
    assert plain_ws._branch.store.objects.is_intact(bytes.fromhex(plain_ws.resolve("@~1").root))


def test_a_database_whose_last_pages_were_never_written_is_sound(tmp_path):
    database = Database(path := tmp_path / "short.mdb")
    for number in range(5):
        with database.transaction(write=True) as transaction:
            transaction.put(b"kept", protect(b"kept", b"%d" % number))
            transaction.put(b"passing", bytes(100_000 * number))
            transaction.delete(b"passing")
    full_size = (database.environment.info()["last_pgno"] + 1) * os.sysconf("SC_PAGESIZE")
    assert path.stat().st_size < full_size
    assert Database(path).get(b"kept") == b"4"
    assert database.vetting.fault() is None


def test_a_branch_too_damaged_to_mount_goes_on_from_a_sound_checkpoint(ws, project):
    write(project, {"f": "sound"})
    ws.checkpoint()
    write(project, {"f": "in the damaged tree"})
    root = bytes.fromhex(ws.resolve(ws.checkpoint()).root)
    sh("echo unsealed > g; sync g", project)
    reboot(ws)
    spoil(ws, root)
    assert "could not be opened" in cli("fsck", "--repair", cwd="/", status=1).stdout
    cli("mount", project, cwd="/")
    assert texts(project) == {"f": "sound"}
    assert any(b"unsealed" in path.read_bytes() for path in ws.store.glob("branches/*/*.damaged"))
    write(project, {"h": "new work"})
    cli("unmount", project, cwd="/")
    assert texts(project) == {"f": "sound", "h": "new work"}


def test_mounting_a_damaged_top_folder_is_refused_and_leaves_no_dead_mount(ws, project):
    root = bytes.fromhex(ws.resolve(ws.checkpoint()).root)
    reboot(ws)
    spoil(ws, root)
    assert "fsck --repair" in cli("mount", project, cwd=project.parent, status=1).stderr
    assert not os.path.ismount(project)
