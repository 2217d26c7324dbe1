import os

import cowfs
from support import texts, write


def test_a_mount_follows_the_renaming_of_a_folder_above_it(tmp_path):
    write(tmp_path, {"old/project/f": "1"})
    ws = cowfs.Workspace.mount(tmp_path / "old/project")
    os.rename(tmp_path / "old", tmp_path / "new")
    write(tmp_path, {"new/project/f": "2"})
    assert ws.cat(ws.checkpoint(), "f") == b"2"
    ws.unmount()
    assert texts(tmp_path / "new") == {"project/f": "2"}
