"""The commands' output, exit codes and refusals."""

import os

import pytest

import cowfs
from cowfs.fuse import device
from support import cli, cli_json, on_a_terminal, picture, sh, texts, write

ODD = "odd\udcff\x1b[2J\n[red]é"


def test_a_first_meeting_on_a_plain_folder(project):
    write(project, {"keep": "1", "src/app.py": "2"})
    before = picture(project)
    assert "cowfs rollback " in cli("run", "--", "rm", "-r", "src", cwd=project).stderr
    assert os.listdir(project) == ["keep"]
    assert "rm -r src" in cli("log", cwd=project).stdout
    assert "rollback @~1" in cli("rollback", cwd=project).stdout
    cli("rollback", "@~1", cwd=project)
    assert picture(project) == before


def test_json_has_the_keys_of_the_contract(project, store_path):
    mounted = cli_json("mount", project, cwd="/")
    assert (mounted["path"], mounted["store"]) == (str(project), str(store_path))
    write(project, {"f": "1"})
    assert [(c["path"], c["change"]) for c in cli_json("diff", cwd=project)["changes"]] == [
        ("f", "added")
    ]
    taken = cli_json("checkpoint", "a", "-m", "why", "--meta", "k=v=w", cwd=project)["id"]
    status = cli_json("status", "--check", cwd=project)
    assert (status["mounted"], status["pid"], status["branch"]) == (True, mounted["pid"], "main")
    assert status["head"] == taken
    new, old = cli_json("log", cwd=project)["checkpoints"]
    assert (new["id"], new["name"], new["message"]) == (taken, "a", "why")
    assert new["parents"] == [old["id"]] and new["time"] > old["time"]
    assert cli_json("show", "a", cwd=project)["meta"] == {"k": "v=w"}
    rolled = cli_json("rollback", "@~1", cwd=project)
    assert (rolled["saved"], rolled["effects"]) == (taken, [])


def test_a_diff_applies_with_git(plain_ws, project, tmp_path):
    lines = "".join(f"line {number}\n" for number in range(50))
    old = {"f": lines, "gone": "x\n", "with space": "a\r\nb", "é\t": "1\n"}
    new = {"f": "top\n" + lines.replace("line 30\n", ""), "d/new": "y", "with space": "a\r\nc\n"}
    write(project, old)
    write(tmp_path / "copy", old)
    plain_ws.checkpoint()
    sh("rm gone; chmod +x f", project)
    write(project, new | {"é\t": "2\n"})
    sh(f"cowfs -C {project} diff | git apply", tmp_path / "copy")
    assert picture(tmp_path / "copy", times=False) == picture(project, times=False)
    assert cli("diff", "--stat", "--", "d", cwd=project).stdout == "  A d/new\n+1\n"


def test_odd_names_give_valid_json_and_a_safe_terminal(plain_ws, project):
    write(project, {ODD: "\x1b]0;title\x07\n"})
    assert [change["path"] for change in cli_json("diff", cwd=project)["changes"]] == [ODD]
    cli("checkpoint", "-m", ODD, cwd=project)
    for words in ["show", "-p"], ["diff", "@~1"], ["log"], ["cat", "@", ODD], ["cat", "@~1", ODD]:
        shown = on_a_terminal(*words, cwd=project, PAGER="cat")
        assert "\x1b[2J" not in shown and "\x1b]" not in shown and "\\x1b" in shown


def test_refs(plain_ws, project):
    taken = [plain_ws.checkpoint(message=str(number)) for number in range(17)]
    named = plain_ws.checkpoint("première étape")
    expected = {"@": named, "main": named, "première étape~2": taken[-2], "@~~": taken[-2]}
    expected |= {taken[3].id[:10]: taken[3], "@{0s}": named, f"@{{{taken[5].time}}}": taken[5]}
    assert {ref: plain_ws.resolve(ref).id for ref in expected} == {
        ref: checkpoint.id for ref, checkpoint in expected.items()
    }
    firsts = [checkpoint.id[0] for checkpoint in taken]
    causes = {max(firsts, key=firsts.count): "ambiguous", "nonesuch": "names no checkpoint"}
    causes |= {
        "@~99": "past the first",
        "@saved": "no @saved",
        "@{3d}": "as old as",
        "": "names no",
    }
    for ref, cause in causes.items():
        with pytest.raises(cowfs.NotFound, match=cause) as refusal:
            plain_ws.rollback(ref)
        assert refusal.value.hint


def test_bad_names_and_paths_are_explained(ws, project):
    cli("checkpoint", "a", cwd=project)
    for words, status, cause in [
        (["checkpoint", "a"], 1, "already used"),
        (["checkpoint", "main"], 1, "already used"),
        (["checkpoint", "@x"], 2, "cannot be a name"),
        (["checkpoint", "--meta", "bare"], 2, "KEY=VALUE"),
        (["cat", "a", "absent"], 1, "has no 'absent'"),
        (["restore", "a", "../outside"], 2, "outside the workspace"),
        (["restore", "a", "absent"], 1, "exists neither"),
        (["-C", "/", "log"], 1, "not in a workspace"),
    ]:
        assert cause in cli(*words, cwd=project, status=status).stderr
    assert len(ws.log()) == 2


@pytest.mark.parametrize("store", ["project/s", "other/../project/s", "link/s", "project", "."])
def test_a_store_and_a_workspace_may_not_overlap(project, tmp_path, store):
    sh("mkdir other; ln -s project link", tmp_path)
    before = picture(tmp_path)
    assert "is inside" in cli("--store", store, "mount", "project", cwd=tmp_path, status=3).stderr
    assert picture(tmp_path) == before


def test_a_mount_inside_the_folder_is_refused(project, tmp_path):
    write(project, {"inner/f": ""})
    cowfs.Workspace.mount(project / "inner", store=tmp_path / "other")
    assert "another mount inside" in cli("mount", project, cwd="/", status=3).stderr


def test_a_missing_fuse_device_is_explained_before_any_import(project, store_path, monkeypatch):
    monkeypatch.setattr(device, "DEVICE", str(project / "fuse"))
    with pytest.raises(cowfs.MountFailed, match="is missing") as refusal:
        cowfs.Workspace.mount(project)
    assert "--device" in refusal.value.hint and not store_path.exists()


def test_deleting_a_workspace_keeps_its_files(ws, project):
    write(project, {"f": "kept"})
    (listed,) = cli_json("workspace", "list", cwd="/")["workspaces"]
    assert (listed["path"], listed["mounted"]) == (str(project), True)
    cli("workspace", "delete", project, cwd="/", status=3)
    ws.unmount()
    cli("workspace", "delete", listed["id"], cwd="/")
    assert cowfs.workspaces() == [] and texts(project) == {"f": "kept"}


def test_a_workspace_overrides_the_stores_settings(plain_ws, project):
    cli("config", "set", "--global", "timer.interval", "5m", cwd=project)
    assert cli("config", "get", "timer.interval", cwd=project).stdout == "5m\n"
    cli("config", "set", "timer.interval", "0", cwd=project)
    assert (plain_ws.config.get("timer.interval"), cowfs.Config().get("timer.interval")) == (
        "0",
        "5m",
    )
    assert "not a span" in cli("config", "set", "timer.interval", "x", cwd=project, status=2).stderr
    assert "no setting" in cli("config", "get", "timer.x", cwd=project, status=2).stderr


def test_a_settings_file_is_read_as_editors_save_it(plain_ws):
    config = cowfs.Config()
    config.file.write_bytes('\ufeff# réglages\r\n[timer]\r\ninterval = "2 min"\r\n'.encode())
    assert config.get("timer.interval") == "2 min"
    config.set("timer.interval", "3m")
    assert "# réglages" in config.file.read_text()
    for text, cause in ("[timer", "line 1|end of document"), ("[timer]\nintreval = 1", "intreval"):
        config.file.write_text(text)
        with pytest.raises(cowfs.Invalid, match=cause):
            config.all()


def test_the_shell_completes_commands_and_refs(plain_ws, project):
    plain_ws.checkpoint("good")
    for typed, offered in ("cowfs rollb", "rollback"), ("cowfs rollback go", "good"):
        words = f"COMP_WORDS='{typed}' COMP_CWORD={typed.count(' ')}"
        assert (
            sh(f"{words} _COWFS_COMPLETE=bash_complete cowfs", project).stdout
            == f"plain,{offered}\n"
        )
    sh('eval "$(cowfs completion bash)"; complete -p cowfs', project)


@pytest.mark.parametrize("option", ["--store", "-C"])
def test_a_global_option_after_the_command_is_sent_before_it(project, option):
    said = cli("mount", option, "elsewhere", cwd=project, status=2).stderr
    assert f"{option} goes before the command, as in `cowfs {option} " in said
