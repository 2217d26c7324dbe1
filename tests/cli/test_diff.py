"""What `cowfs diff` prints is a patch."""

import random

import pytest

import cowfs
from support import picture, sh, write


def applies(project, copy, tool):
    sh(f"cowfs -C {project} diff | {tool}", copy)
    return picture(copy, times=False) == picture(project, times=False)


@pytest.mark.parametrize("tool", ["git apply", "patch -p1 --fuzz=0"])
def test_edits_among_repeated_lines_apply(plain_ws, project, tmp_path, tool):
    pick, old, new = random.Random(1), {}, {}
    for number in range(150):
        lines = pick.choices(["}\n", "\n", "x\n"], k=pick.randrange(1, 30))
        old[f"f{number}"] = "".join(lines)
        for _ in range(pick.randrange(1, 4)):
            at = pick.randrange(len(lines) + 1)
            lines[at : at + pick.randrange(3)] = pick.choices(["}\n", "\n"], k=pick.randrange(1, 4))
        new[f"f{number}"] = "".join(lines)
    write(project, old)
    write(tmp_path / "copy", old)
    plain_ws.checkpoint()
    write(project, new)
    assert applies(project, tmp_path / "copy", tool)


@pytest.mark.parametrize(
    "change",
    ["rm f; ln -s d f", "rm link; echo new > link", "ln -sf d link", "rm -r d; echo new > d"],
)
def test_a_change_of_type_applies(plain_ws, project, tmp_path, change):
    (tmp_path / "copy").mkdir()
    for folder in project, tmp_path / "copy":
        sh("mkdir d; echo inner > d/f; echo old > f; ln -s f link", folder)
    plain_ws.checkpoint()
    sh(change, project)
    assert applies(project, tmp_path / "copy", "git apply")


def test_a_rewrite_too_long_to_search_applies(plain_ws, project, tmp_path):
    def text(word):
        return "top\n" * 5 + "".join(f"{word} {n}\n" for n in range(11_000)) + "end\n" * 5

    write(project, {"f": text("old")})
    write(tmp_path / "copy", {"f": text("old")})
    plain_ws.checkpoint()
    write(project, {"f": text("new")})
    assert applies(project, tmp_path / "copy", "git apply")


def test_what_no_patch_can_hold_is_told_and_passed_over(plain_ws, project, tmp_path):
    (tmp_path / "copy").mkdir()
    sh("mkdir -m 755 d", project)
    plain_ws.checkpoint()
    sh("chmod 700 d; mkdir empty; mkfifo pipe; echo new > f", project)
    told = sh(
        f"cowfs -C {project} diff | tee ../patch; git apply ../patch", tmp_path / "copy"
    ).stdout
    assert "Folder d modified\nmode 0755 -> 0700\nFolder empty added\n" in told
    assert "Fifo pipe added\n" in told
    assert [path.name for path in (tmp_path / "copy").iterdir()] == ["f"]


def test_damage_met_while_comparing_names_the_file(plain_ws, project, store_path):
    content = random.Random(1).randbytes(400_000)
    write(project, {"model.bin": content})
    before = plain_ws.checkpoint()
    write(project, {"model.bin": content[:-1] + b"!"})
    after = plain_ws.checkpoint()
    for pack in (store_path / "packs").iterdir():
        pack.write_bytes(pack.read_bytes().replace(content[-99:-1], bytes(98)))
    with pytest.raises(cowfs.Damaged, match=r"model\.bin"):
        plain_ws.diff(before, after, patch=True)
