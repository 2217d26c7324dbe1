import os

import cowfs
from support import write


def test_a_file_changed_after_it_was_read_ahead_gives_its_new_content(project):
    write(project, {f"f{index}": os.urandom(100_000) for index in range(8)})
    expected = {name: (project / name).read_bytes() for name in os.listdir(project)}
    cowfs.Workspace.mount(project)
    *first, changed, last = os.listdir(project)
    for name in first:
        assert (project / name).read_bytes() == expected[name]
    with open(project / changed, "r+b") as file:
        file.write(b"new")
    assert (project / changed).read_bytes() == b"new" + expected[changed][3:]
    assert (project / last).read_bytes() == expected[last]
