import os

import pytest

from support import write


@pytest.fixture
def awkward(project):
    """`project`, with one of everything that archives tend to lose."""
    write(
        project,
        {
            "a.txt": "one",
            "empty": "",
            "big": bytes(range(256)) * 3000,
            "gone/deep/x": "x",
            "turns/into-a-file": "y",
            "café/" + "long" * 50 + "/" + "é" * 90: "accents",
            os.fsdecode(b"not\xffutf8\n-" + b"x" * 120): "bytes",
            os.fsdecode(b"\xfe" * 100): "a full name field",
        },
    )
    (project / "hollow").mkdir(0o750)
    (project / "python").symlink_to("/usr/bin/python3")
    (project / "far").symlink_to("../" * 60 + "x")
    os.link(project / "a.txt", project / "gone/twin")
    os.link(project / "a.txt", project / "twin")
    os.mkfifo(project / "pipe")
    with open(project / "sparse", "wb") as file:
        file.seek(3_000_001)
        file.write(b"island")
        file.truncate(5_000_003)
    os.setxattr(project / "big", "user.binary", b"\xff\0\n=")
    os.setxattr(project / "hollow", "user.note", "é".encode())
    os.utime(project / "empty", ns=(0, 1_000_000_001))
    os.chmod(project / "big", 0o4755)
    return project
