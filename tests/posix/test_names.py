"""Names, links and special files behave as on a local disk."""

import ctypes
import errno
import os
import socket
import stat

import pytest

from support import sh, texts, write

NOREPLACE, EXCHANGE = 1, 2


def errno_of(call, *arguments):
    with pytest.raises(OSError) as caught:
        call(*arguments)
    return caught.value.errno


def renameat2(source, destination, flags):
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(-100, bytes(source), -100, bytes(destination), flags):
        raise OSError(ctypes.get_errno(), "renameat2")


def test_a_name_is_any_bytes_up_to_255(folder):
    names = [b"\xff\xfe", "caf\u00e9".encode(), "cafe\u0301".encode(), b"a\nb", b"x" * 255]
    for name in names:
        (folder / os.fsdecode(name)).write_bytes(name)
    assert sorted(os.listdir(bytes(folder))) == sorted(names)
    assert [(folder / os.fsdecode(name)).read_bytes() for name in names] == names
    assert errno_of((folder / ("x" * 256)).touch) == errno.ENAMETOOLONG


def test_a_symlink_keeps_its_target_as_given(folder):
    for name, target in ("odd", b"../\xff//x/"), ("long", b"y" * 4095):
        os.symlink(target, bytes(folder / name))
        assert os.readlink(bytes(folder / name)) == target
        assert (folder / name).lstat().st_size == len(target)


def test_hard_links_are_one_file(folder):
    write(folder, {"a": "one"})
    os.link(folder / "a", folder / "b")
    (folder / "b").write_text("both")
    assert texts(folder) == {"a": "both", "b": "both"}
    assert (folder / "a").samefile(folder / "b")
    assert (folder / "a").stat().st_nlink == 2
    (folder / "a").unlink()
    assert (folder / "b").stat().st_nlink == 1


def test_rename_refuses_what_would_lose_files(folder):
    write(folder, {"file": "", "full/f": "", "other/f": ""})
    assert errno_of(os.rename, folder / "other", folder / "full") == errno.ENOTEMPTY
    assert errno_of(os.rename, folder / "file", folder / "full") == errno.EISDIR
    assert errno_of(os.rename, folder / "full", folder / "file") == errno.ENOTDIR
    assert errno_of(os.rename, folder / "full", folder / "full/in") == errno.EINVAL
    assert errno_of(os.rmdir, folder / "full") == errno.ENOTEMPTY


def test_a_moved_folder_takes_its_link_and_its_users_along(folder):
    write(folder, {"a/moved/f": "1", "b/f": ""})
    assert sh("mv ../moved ../../b; cat f; ls ..", folder / "a/moved").stdout == "1f\nmoved\n"
    assert [(folder / name).stat().st_nlink for name in "ab"] == [2, 3]


def test_renameat2_exchanges_and_refuses_to_replace(folder, not_portable):
    write(folder, {"a": "file", "b/f": "inside"})
    assert errno_of(renameat2, folder / "a", folder / "b/f", NOREPLACE) == errno.EEXIST
    assert errno_of(renameat2, folder / "a", folder / "c", EXCHANGE) == errno.ENOENT
    renameat2(folder / "a", folder / "b", EXCHANGE)
    renameat2(folder / "b", folder / "c", NOREPLACE)
    assert texts(folder) == {"a/f": "inside", "c": "file"}


@pytest.mark.parametrize("removal", ["rm f", "echo new >g; mv g f; rm f"])
def test_an_open_file_outlives_its_name(folder, removal):
    with (folder / "f").open("w+b", buffering=0) as file:
        file.write(b"kept")
        sh(removal, folder)
        assert os.listdir(folder) == []
        file.write(b" and more")
        file.truncate(8)
        assert os.pread(file.fileno(), 99, 0) == b"kept and"
        assert os.fstat(file.fileno()).st_nlink == 0


def test_deleting_while_listing_skips_nothing(folder):
    write(folder, {f"file-{number:040}": "" for number in range(600)})
    for entry in os.scandir(folder):
        assert entry.is_file() and entry.inode() == entry.stat().st_ino
        os.unlink(entry)
    assert os.listdir(folder) == []


def test_a_fifo_carries_data(folder):
    assert sh("mkfifo pipe; echo hello >pipe & cat pipe", folder).stdout == "hello\n"
    assert (folder / "pipe").is_fifo()


def test_a_socket_takes_connections(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind("socket")
        server.listen()
        client.connect("socket")
        client.sendall(b"hello")
        with server.accept()[0] as accepted:
            assert accepted.recv(5) == b"hello"
    assert (folder / "socket").is_socket()


@pytest.mark.parametrize("kind", [stat.S_IFCHR, stat.S_IFBLK])
def test_a_device_node_keeps_its_numbers(folder, as_root, kind):
    os.mknod(folder / "node", kind | 0o600, os.makedev(4000, 70_000))
    found = (folder / "node").stat()
    assert (found.st_mode, found.st_rdev) == (kind | 0o600, os.makedev(4000, 70_000))


def test_statfs_shows_the_disk_beneath(folder, tmp_path):
    found, disk = os.statvfs(folder), os.statvfs(tmp_path)
    assert found.f_namemax == 255
    assert found.f_blocks * found.f_frsize == disk.f_blocks * disk.f_frsize
    assert 0 < found.f_bavail <= found.f_bfree <= found.f_blocks
