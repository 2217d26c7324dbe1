"""Other programs read exports back exactly, and an export never costs anyone a file."""

import os
import socket
import tarfile

import pytest

import cowfs
from cowfs_store import disk
from support import cli, cli_json, picture, sh, texts, write

EDITS = """rm -r gone turns; echo file > turns; echo two >> a.txt; rm empty; mkdir empty
mv café moved; chmod 700 hollow; ln big big-twin"""
FORMS = ["out", "out.tar", "out.tar.gz", "out.tar.zst", "out.oci"]


def content(path):
    files = [path] if path.is_file() else sorted(p for p in path.rglob("*") if p.is_file())
    return [(file.relative_to(path), file.read_bytes()) for file in files]


def unpacked(export):
    if export.suffix == ".oci":
        rootless = "--rootless" if os.geteuid() else ""
        sh(f"umoci unpack {rootless} --image {export.name}:latest bundle", export.parent)
        return export.parent / "bundle/rootfs"
    if export.is_file():
        done = sh(f"mkdir x; tar -xpf {export.name} --xattrs -C x", export.parent)
        assert "unknown" not in done.stderr.lower()
        return export.parent / "x"
    return export


@pytest.mark.parametrize("name", FORMS)
def test_other_programs_read_an_export_back_exactly(awkward, tmp_path, name):
    cowfs.Workspace.init(awkward).export("@", tmp_path / name)
    assert picture(unpacked(tmp_path / name)) == picture(awkward)


def test_gnu_tar_reads_times_before_1970_and_odd_xattr_names(project, tmp_path):
    write(project, {"f": "old"})
    os.setxattr(project / "f", "user.a=b%3D%", b"")
    os.utime(project / "f", ns=(0, -1_500_000_001))
    ws = cowfs.Workspace.init(project)
    ws.export("@", tmp_path / "out.tar")
    assert picture(unpacked(tmp_path / "out.tar")) == picture(project)
    ws.import_(tmp_path / "out.tar", "back")
    assert picture(ws.export("back", tmp_path / "back").path) == picture(project)


def test_umoci_applies_a_layer_with_its_whiteouts(awkward, tmp_path):
    ws = cowfs.Workspace.init(awkward)
    ws.checkpoint("base")
    sh(EDITS, awkward)
    ws.export(ws.checkpoint(), tmp_path / "out.oci", base="base")
    assert picture(unpacked(tmp_path / "out.oci")) == picture(awkward)


def test_a_layer_holds_only_what_changed(plain_ws, project, tmp_path):
    write(project, {"same": "1", "d/edited": "1", "d/gone/x": "1", "d/!first": "1"})
    base = plain_ws.checkpoint()
    sh("rm -r d/gone; echo 2 | tee d/edited 'd/!first'", project)
    plain_ws.export(plain_ws.checkpoint(), tmp_path / "layer.tar", base=base)
    listed = sh("tar -tf layer.tar", tmp_path).stdout.split()
    assert listed == ["./", "d/", "d/.wh.gone", "d/!first", "d/edited"]


@pytest.mark.parametrize("name", FORMS[1:])
def test_the_same_checkpoint_gives_the_same_bytes(awkward, tmp_path, name):
    ws = cowfs.Workspace.init(awkward)
    first, second = (ws.export("@", tmp_path / f"{n}-{name}").path for n in (1, 2))
    assert content(first) == content(second)


def test_holes_take_no_room(awkward, tmp_path):
    ws = cowfs.Workspace.init(awkward)
    assert ws.export("@", tmp_path / "out.tar").path.stat().st_size < 1_000_000
    assert (ws.export("@", tmp_path / "out").path / "sparse").stat().st_blocks < 100


def test_secrets_are_named_or_left_out(plain_ws, project, tmp_path):
    files = {".env": "", ".env.example": "", "k/id_rsa": "", "build/a.pem": "", "t.token": ""}
    write(project, files)
    plain_ws.checkpoint()
    warned = cli("export", "@", "../all", "--exclude", "build/", cwd=project).stderr
    assert warned.split("\n")[1:] == ["  .env", "  k/id_rsa", ""]
    done = cli_json("export", "@", "../some", "--no-secrets", cwd=project)
    assert (done["secrets"], done["withheld"]) == ([], [".env", "build/a.pem", "k/id_rsa"])
    assert set(texts(tmp_path / "some")) == {".env.example", "t.token"}
    plain_ws.config.set("paths.secret", '["[t].tok*"]')
    assert plain_ws.export("@", tmp_path / "own").secrets == ["t.token"]


def test_a_hard_link_survives_the_exclusion_of_its_first_name(awkward, tmp_path):
    cowfs.Workspace.init(awkward).export("@", tmp_path / "out.tar", exclude=["a.txt"])
    out = unpacked(tmp_path / "out.tar")
    assert not (out / "a.txt").exists()
    assert (out / "twin").read_text() == "one" and (out / "twin").samefile(out / "gone/twin")


def test_sockets_are_named_and_left_out(plain_ws, project, tmp_path):
    os.chdir(project)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("s")
    assert plain_ws.export(plain_ws.checkpoint(), tmp_path / "out.tar").sockets == ["s"]
    with tarfile.open(tmp_path / "out.tar") as tar:
        assert tar.getnames() == ["."]


def test_a_name_that_looks_like_a_whiteout_goes_in_no_layer(plain_ws, project, tmp_path):
    write(project, {".wh.x": "real"})
    plain_ws.checkpoint()
    for options in {"base": "@~1"}, {"format": "oci"}:
        with pytest.raises(cowfs.Refused, match=r"\.wh\.x"):
            plain_ws.export("@", tmp_path / "out", **options)
    plain_ws.import_(plain_ws.export("@", tmp_path / "out.tar").path, "back", base="@~1")
    assert plain_ws.cat("back", ".wh.x") == b"real"


@pytest.mark.parametrize("name", FORMS)
def test_only_an_unchanged_export_is_replaced(plain_ws, project, tmp_path, name):
    out = tmp_path / name
    plain_ws.export("@", out)
    write(project, {"f": "new"})
    plain_ws.export(plain_ws.checkpoint(), out)
    assert texts(unpacked(out)) == {"f": "new"}
    with (out if out.is_file() else min(p for p in out.rglob("*") if p.is_file())).open("a") as f:
        f.write("the user's own work")
    before = content(out)
    with pytest.raises(cowfs.Refused, match="has changed"):
        plain_ws.export("@", out)
    assert content(out) == before and not list(tmp_path.glob(".cowfs-*"))


def test_a_stranger_is_never_replaced_but_an_empty_place_is(plain_ws, project, tmp_path):
    write(tmp_path, {"mine/notes": "precious", "mine.tar": "precious", "empty.tar": ""})
    (tmp_path / "empty").mkdir()
    for name in "mine", "mine.tar", ".":
        with pytest.raises(cowfs.Refused):
            plain_ws.export("@", tmp_path / name)
    assert (tmp_path / "mine/notes").read_text() == (tmp_path / "mine.tar").read_text()
    for name in "empty", "empty.tar":
        assert plain_ws.export("@", tmp_path / name).entries == 1


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("fault", ["full", "garbling"])
def test_a_failure_keeps_the_last_good_export(project, tmp_path, monkeypatch, name, fault):
    write(project, {"f": "first"})
    ws = cowfs.Workspace.init(project)
    before = content(ws.export("@", tmp_path / name).path)
    real = disk.write

    def faulty(fd, parts, size, offset):
        if ".cowfs-export-" not in os.readlink(f"/proc/self/fd/{fd}"):
            return real(fd, parts, size, offset)
        if fault == "full":
            raise OSError(28, "No space left on device")
        return real(fd, [b"?" * size], size, offset)

    monkeypatch.setattr(disk, "write", faulty)
    with pytest.raises(cowfs.Error, match="disk is full" if fault == "full" else "read back"):
        ws.export("@", tmp_path / name)
    assert content(tmp_path / name) == before and not list(tmp_path.glob(".cowfs-*"))


def test_damage_in_the_store_names_the_file(project, tmp_path, store_path):
    data = bytes(range(256))
    write(project, {"precious": data})
    ws = cowfs.Workspace.init(project)
    (project / "precious").unlink()  # Or a scan may read it again, which mends the store.
    for pack in store_path.glob("packs/*.pack"):
        pack.write_bytes(pack.read_bytes().replace(data, data[::-1]))
    with pytest.raises(cowfs.Damaged, match="precious"):
        ws.export("@", tmp_path / "out.tar")
    assert not (tmp_path / "out.tar").exists()


def test_a_destination_in_the_workspace_or_its_store_is_refused(ws, project, tmp_path, store_path):
    (tmp_path / "door").symlink_to(project)
    for place in "out.tar", "../door/new/out", store_path / "out.tar":
        assert "inside" in cli("export", "@", place, cwd=project, status=3).stderr
    assert not os.listdir(project) and not (store_path / "out.tar").exists()


def test_an_export_has_only_what_an_open_file_held_at_the_checkpoint(ws, project, tmp_path):
    with open(project / "log", "wb", buffering=0) as log:
        log.write(b"one")
        taken = ws.checkpoint()
        log.write(b"two")
        assert texts(ws.export(taken, tmp_path / "out").path) == {"log": "one"}


def test_changes_that_no_checkpoint_holds_are_mentioned(plain_ws, project, tmp_path):
    write(project, {"f": "new"})
    assert "cowfs checkpoint" in cli("export", "@", "../out", cwd=project).stderr
    plain_ws.checkpoint()
    assert not plain_ws.export("@", tmp_path / "out").behind


def test_an_unknown_kind_of_archive_is_not_taken_for_a_folder(plain_ws, tmp_path):
    with pytest.raises(cowfs.Invalid, match=r"\.zip"):
        plain_ws.export("@", tmp_path / "out.zip")
