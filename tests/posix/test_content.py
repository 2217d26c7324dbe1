"""Reads, writes, holes, mappings and locks behave as on a local disk."""

import errno
import fcntl
import mmap
import os
import random
import shutil
import subprocess
import sys

import pytest

from support import sh
from workloads import noise

MIB = 1 << 20


def uncached(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return file.read()


def test_random_writes_and_truncations_match_a_model(folder):
    dice, model = random.Random(1), bytearray()
    with (folder / "f").open("w+b", buffering=0) as file:
        for _ in range(300):
            at, data = dice.randrange(200_000), dice.randbytes(dice.randrange(1, 20_000))
            model += bytes(max(0, at - len(model)))
            if dice.random() < 0.1:
                file.truncate(at)
                del model[at:]
            else:
                os.pwrite(file.fileno(), data, at)
                model[at : at + len(data)] = data
    assert uncached(folder / "f") == model


def test_appends_from_many_processes_all_land(folder):
    sh("for n in 1 2 3 4; do (for i in $(seq 50); do echo $n.$i >>log; done) & done; wait", folder)
    assert len(set(uncached(folder / "log").split())) == 200


def test_a_sparse_file_takes_no_room(folder):
    with (folder / "f").open("w+b", buffering=0) as file:
        os.pwrite(file.fileno(), b"end", 1 << 36)
        assert os.pread(file.fileno(), 9, (1 << 36) - 2) == b"\0\0end"
        assert os.fstat(file.fileno()).st_blocks < 100
    (folder / "f").unlink()


def test_seeking_finds_holes_and_data(folder, not_portable):
    with (folder / "f").open("w+b", buffering=0) as file:
        os.pwrite(file.fileno(), noise(MIB), MIB)
        file.truncate(4 * MIB)
        assert file.seek(0, os.SEEK_HOLE) == 0
        assert file.seek(0, os.SEEK_DATA) == MIB
        assert file.seek(MIB, os.SEEK_HOLE) == 2 * MIB
        with pytest.raises(OSError) as caught:
            file.seek(2 * MIB, os.SEEK_DATA)
        assert caught.value.errno == errno.ENXIO


def test_posix_fallocate_grows_a_file_and_keeps_its_data(folder):
    with (folder / "f").open("w+b", buffering=0) as file:
        file.write(b"data")
        os.posix_fallocate(file.fileno(), 0, 20_000)
    assert uncached(folder / "f") == b"data".ljust(20_000, b"\0")


def test_fallocate_punches_zeroes_and_keeps_the_size(folder, not_portable):
    model = bytearray(noise(50_000))
    (folder / "f").write_bytes(model)
    sh("fallocate -p -o 100 -l 9000 f; fallocate -n -l 1M f; fallocate -p -o 49000 -l 1M f", folder)
    model[100:9100], model[49_000:] = bytes(9000), bytes(1000)
    assert (folder / "f").read_bytes() == uncached(folder / "f") == model


def test_copy_file_range_copies_between_offsets(folder):
    data = noise(300_000)
    (folder / "a").write_bytes(data)
    with (folder / "a").open("rb") as source, (folder / "b").open("wb") as copy:
        done = 0
        while step := os.copy_file_range(source.fileno(), copy.fileno(), MIB, 7 + done, 3 + done):
            done += step
    assert uncached(folder / "b") == bytes(3) + data[7:]


def test_copying_a_sealed_file_shares_its_chunks(project, store_path):
    def stored():
        return sum(path.stat().st_size for path in store_path.glob("branches/*/*"))

    (project / "a").write_bytes(noise(8 * MIB))
    sh("cowfs mount", project)
    before = stored()
    with (project / "a").open("rb") as source, (project / "b").open("wb") as copy:
        while os.copy_file_range(source.fileno(), copy.fileno(), 8 * MIB):
            pass
    assert stored() - before < 2 * MIB
    assert uncached(project / "b") == noise(8 * MIB)


def test_a_shared_mapping_and_the_file_agree(folder):
    with (folder / "f").open("w+b", buffering=0) as file:
        file.truncate(10_000)
        with mmap.mmap(file.fileno(), 0) as mapping:
            mapping[5000:5003] = b"map"
            os.pwrite(file.fileno(), b"write", 0)
            assert (mapping[:5], os.pread(file.fileno(), 3, 5000)) == (b"write", b"map")
    assert uncached(folder / "f") == (b"write".ljust(5000, b"\0") + b"map").ljust(10_000, b"\0")


def test_direct_io_reads_what_it_wrote(folder):
    (folder / "a").write_bytes(noise(2 * MIB))
    sh("dd if=a of=b bs=1M oflag=direct; dd if=b of=c bs=64k iflag=direct", folder)
    assert (folder / "c").read_bytes() == noise(2 * MIB)


@pytest.mark.parametrize("call", ["flock", "lockf"])
def test_a_lock_keeps_other_processes_out(folder, call):
    attempt = f"import fcntl; fcntl.{call}(open('f', 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    command = f'{sys.executable} -S -c "{attempt}"'
    with (folder / "f").open("w") as file:
        getattr(fcntl, call)(file, fcntl.LOCK_EX)
        assert "BlockingIOError" in sh(command, folder, check=False).stderr
    sh(command, folder)


def test_programs_and_scripts_run(folder):
    shutil.copy(shutil.which("bash"), folder / "bash")
    (folder / "script").write_text("#!./bash\nrm bash; echo still running")
    assert sh("./script", folder, check=False).returncode == 126
    assert sh("chmod +x script; ./script", folder).stdout == "still running\n"


FOLLOWER = """
import os, sys
file, size = os.open(sys.argv[1], os.O_RDONLY), 0
print(flush=True)
while size < 50_000:
    start = max(size - 3000, 0)
    data = os.pread(file, 65536, start)
    assert b"\\0" not in data
    size = start + len(data)
"""


def test_followers_of_a_growing_file_see_only_what_was_written(folder):
    """With FOPEN_DIRECT_IO for new files, they would see zeros at the end of its last page."""
    for name in "abc":
        with open(folder / name, "xb", buffering=0) as file:
            command = [sys.executable, "-S", "-c", FOLLOWER, file.name]
            followers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
            assert all(follower.stdout.readline() for follower in followers)
            for _ in range(500):
                file.write(b"x" * 100)
        for follower in followers:
            follower.communicate(timeout=60)
            assert follower.returncode == 0
