"""Modes, owners, times and xattrs behave as on a local disk, for other users too."""

import errno
import os
import time

import pytest

import cowfs
from permissions import OTHER, USER, mode_of, succeeds
from support import sh, write


@pytest.fixture
def shared(folder, as_root):
    folder.chmod(0o777)
    return folder


def test_xattrs_are_set_listed_replaced_and_removed(folder):
    (file := folder / "f").touch()
    os.setxattr(file, "user.a", b"\0\xff" * 500, os.XATTR_CREATE)
    os.setxattr(file, "user.empty", b"")
    assert os.getxattr(file, "user.a") == b"\0\xff" * 500
    assert os.getxattr(file, "user.empty") == b""
    os.setxattr(file, "user.a", b"new", os.XATTR_REPLACE)
    os.removexattr(file, "user.empty")
    names = [name for name in os.listxattr(file) if name.startswith("user.")]
    assert {name: os.getxattr(file, name) for name in names} == {"user.a": b"new"}


@pytest.mark.parametrize(
    ("call", "arguments", "code"),
    [
        (os.setxattr, ("user.a", b"", os.XATTR_CREATE), errno.EEXIST),
        (os.setxattr, ("user.b", b"", os.XATTR_REPLACE), errno.ENODATA),
        (os.setxattr, ("unknown.b", b""), errno.EOPNOTSUPP),
        (os.getxattr, ("user.b",), errno.ENODATA),
        (os.removexattr, ("user.b",), errno.ENODATA),
    ],
)
def test_xattr_mistakes_get_their_errno(folder, call, arguments, code):
    os.setxattr(folder, "user.a", b"1")
    with pytest.raises(OSError) as caught:
        call(folder, *arguments)
    assert caught.value.errno == code


@pytest.mark.parametrize("moment", [1_073_741_823, 4_000_000_000_123_456_789, -1_500_000_001])
def test_times_keep_their_nanoseconds(folder, moment):
    os.utime(folder, ns=(moment + 1, moment))
    assert (folder.stat().st_atime_ns, folder.stat().st_mtime_ns) == (moment + 1, moment)


def test_touching_one_time_leaves_the_other(folder):
    sh("touch -d @1000 f; touch -m f", folder)
    assert (folder / "f").stat().st_atime == 1000
    assert (folder / "f").stat().st_mtime == pytest.approx(time.time(), abs=600)


@pytest.mark.parametrize("change", ["echo 1 >>f", ": >f", "truncate -s 9 f", "touch f"])
def test_changing_a_file_moves_its_mtime(folder, change):
    sh(f"echo 0 >f; touch -d @1000 f; {change}", folder)
    assert (folder / "f").stat().st_mtime > 1000


def test_truncating_an_empty_file_on_open_moves_its_mtime(folder):
    sh("touch -d @1000 stamp; : >stamp", folder)
    assert (folder / "stamp").stat().st_mtime > 1000


def test_other_users_get_what_the_modes_allow(shared):
    assert succeeds(USER, "umask 077; echo secret >private; umask 022; echo 1 >public", shared)
    assert (shared / "private").stat()[4:6] == (USER, USER)
    assert succeeds(OTHER, "grep -q 1 public", shared)
    for forbidden in "cat private", "echo 2 >>public", "chmod 777 public", f"chown {OTHER} public":
        assert not succeeds(OTHER, forbidden, shared)


def test_in_a_sticky_folder_only_the_owner_deletes(shared):
    shared.chmod(0o1777)
    assert succeeds(USER, "touch f; chmod 666 f", shared)
    assert not succeeds(OTHER, "rm -f f", shared)
    assert not succeeds(OTHER, "mv f g", shared)
    assert succeeds(USER, "rm f", shared)


def test_a_setgid_folder_hands_down_its_group(shared):
    os.chown(shared, -1, OTHER)
    shared.chmod(0o2777)
    assert succeeds(USER, "umask 022; touch f; mkdir d", shared)
    assert [(shared / name).stat().st_gid for name in "fd"] == [OTHER, OTHER]
    assert [mode_of(shared / name) for name in "fd"] == [0o644, 0o2755]


@pytest.mark.parametrize(
    "change", ["echo 1 >>f", ": >f", "truncate -s 1 f", "fallocate -x -l 9k f", "cat g 1<>f"]
)
def test_a_change_by_another_user_drops_setuid_and_setgid(shared, change):
    write(shared, {"f": "program", "g": "another"})
    (shared / "f").chmod(0o6777)
    assert succeeds(USER, change, shared)
    assert mode_of(shared / "f") == 0o777


def test_root_writes_keep_setuid_and_chown_drops_it(shared):
    sh("touch f; chmod 6755 f; echo 1 >>f", shared)
    assert mode_of(shared / "f") == 0o6755
    os.chown(shared / "f", USER, -1)
    assert mode_of(shared / "f") == 0o755


def test_without_allow_other_a_mount_is_its_owners_alone(project, as_root):
    project.chmod(0o777)
    assert succeeds(USER, "touch f", project)
    cowfs.Workspace.mount(project)
    assert not succeeds(USER, "touch g", project)
    assert os.listdir(project) == ["f"]


def test_xattrs_past_the_limit_are_refused(ws, project):
    for number in range(3):
        os.setxattr(project, f"user.{number}", bytes(64 << 10))
    with pytest.raises(OSError) as caught:
        os.setxattr(project, "user.3", bytes(64 << 10))
    assert caught.value.errno == errno.ENOSPC
