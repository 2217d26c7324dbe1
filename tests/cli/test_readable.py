"""What a person reads, and the words that git has taught them to type."""

import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

import cowfs
from cowfs.text import shortened
from cowfs_cli import menu
from cowfs_cli.context import Context
from cowfs_cli.main import cli
from cowfs_cli.mcp_server import Tools
from support import cli as real
from support import on_a_terminal, sh, texts, write

INSTALL = "mkdir deps; for n in $(seq 40); do echo $n >deps/$n.js; done; echo 2 >z.py; rm notes.md"


@pytest.fixture
def say(project):
    def say(*words):
        result = CliRunner().invoke(cli, ["-C", str(project), *words], catch_exceptions=False)
        return result.output

    return say


@pytest.fixture
def installed(project):
    write(project, {".gitignore": "deps/\n", "z.py": "1\n", "notes.md": "mine\n"})
    ws = cowfs.Workspace.init(project)
    ws.run(["sh", "-c", INSTALL])
    return ws


def test_every_list_folds_what_git_ignores_and_all_unfolds_it(installed, say):
    assert say("diff", "@~1", "--stat") == "  D notes.md\n  M z.py\n  deps/ +40\n+40 ~1 -1\n"
    for words in ["show"], ["revert", "@", "--dry-run"], ["rollback", "@~1", "--dry-run"]:
        folded, whole = say(*words), say(*words, "--all")
        assert "notes.md" in folded and "  deps/ " in folded and "7.js" not in folded
        assert whole.index("z.py") < whole.index("deps/7.js")
    assert "deps/7.js" in say("diff", "@~1", "--json")
    for form in "md", "html":
        report = installed.report().render(form)
        assert "notes.md" in report and "deps/" in report and "7.js" not in report
    answer = Tools(Context(folder=installed.path)).diff("@~1")
    assert (answer["folded"], answer["more"], len(answer["changes"])) == (["deps/ +40"], 0, 2)
    assert "z.py" in answer["patch"] and "7.js" not in answer["patch"]


def test_a_piped_patch_is_whole_and_a_terminals_is_folded_coloured_and_paged(installed, project):
    short = on_a_terminal("diff", "@~1", cwd=project, PAGER="sed s/^/paged:/")
    assert "\x1b[32m+2" in short and "deps/" in short and "7.js" not in short
    assert "paged:" not in short
    long = on_a_terminal("diff", "@~1", "--all", cwd=project, PAGER="sed s/^/paged:/")
    assert "paged:\x1b[32m+40" in long
    sh("cowfs diff @~1 | git apply -R", project)
    assert texts(project) == {".gitignore": "deps/\n", "z.py": "1\n", "notes.md": "mine\n"}


def test_a_rollback_names_the_steps_edits_and_commits_that_it_took(project, say):
    sh("git init -qb main; echo 1 >a; git add a; git commit -qm first", project)
    ws = cowfs.Workspace.init(project)
    ws.run(["touch", "by-agent"])
    sh("echo 2 >a; git commit -qam 'My own work'", project)
    ws.run(["git", "commit", "-q", "--allow-empty", "-m", "Its work"])
    write(project, {"unsaved": ""})
    planned, done = say("rollback", "@~3", "--dry-run"), say("rollback", "@~3")
    for text, verb in (planned, "would take"), (done, "took"):
        assert f"It {verb} back 2 steps:" in text and "touch by-agent" in text
        assert "branch main loses 2 commits" in text and ".git/objects" not in text
        edits, commits = (line for line in text.splitlines() if "your own" in line)
        assert edits.endswith(": a, unsaved") and commits.endswith(" My own work")
        assert "Its work" not in commits
    assert "It brought back 2 steps:" in say("rollback", "@saved")


def test_a_rollback_that_changes_nothing_names_the_last_step_that_did(installed, say):
    step = installed.head[:8]
    assert "`cowfs rollback @~1`" in say("rollback")
    installed.run(["true"])
    assert f"`cowfs rollback {step}~1`" in say("rollback")
    assert f"last step that changed files is {step}" in say("rollback", "@~1")
    assert "cowfs rollback" not in say("rollback", "--stop")  # As a stale writer's warning advises.


def test_refs_as_git_spells_them(installed, project):
    first, head = installed.resolve("@~1"), installed.resolve("@")
    for ref in "HEAD~1", "HEAD^", "@^1", f"{head.id[:8]}^", "main^", "@^0~":
        assert installed.resolve(ref) == first
    side = installed.fork("side").checkpoint("odd^")
    assert (installed.resolve("odd^").id, installed.resolve("odd^^")) == (side.id, head)
    installed.merge("side")
    assert installed.resolve("HEAD^2").id == side.id
    for ref, hint in ("a..b", "diff A..B"), ("@:z.py", "cat REF PATH"), ("@~1^2", "~2"):
        with pytest.raises(cowfs.NotFound) as failure:
            installed.resolve(ref)
        assert hint in failure.value.hint
    assert installed.checkpoint("HEAD").id == installed.resolve("HEAD").id


def test_diff_tells_refs_ranges_paths_and_patterns_apart(installed, project, say):
    write(project, {"z.py": "3\n"})
    for words in ["z.py"], ["HEAD~1..HEAD", "z.py"], ["@~1..", "*.py"], ["@~1", "--", "*.py"]:
        assert say("diff", "--stat", *words) == "  M z.py\n~1\n"
    assert say("diff", "--stat", "@~1", "notes.md") == "  D notes.md\n-1\n"
    assert say("diff", "--", "notes.md", ".gitignore") == ""
    for words in ["@~1", "--", "z.py", "typo"], ["--", "*.typo"], ["typo"]:
        with pytest.raises(cowfs.NotFound, match="typo"):
            say("diff", *words)


def test_restore_without_a_ref_gives_the_last_version(installed, project, say):
    write(project, {"z.py": "3\n"})
    first = installed.resolve("@~1").id
    say("restore", "notes.md", "z.py")
    assert (texts(project)["notes.md"], texts(project)["z.py"]) == ("mine\n", "2\n")
    say("rollback", "@saved")
    say("rollback", "--", "notes.md")
    assert (texts(project)["notes.md"], texts(project)["z.py"]) == ("mine\n", "3\n")
    say("rollback", first, "--", "z.py")
    assert texts(project)["z.py"] == "1\n" and (project / "deps").exists()
    assert "`cowfs rollback @`" in say("restore", "@")
    for words in ["restore", "typo", "z.py"], ["restore", ".gitignore"], ["rollback", "z.py"]:
        with pytest.raises(cowfs.NotFound) as failure:
            say(*words)
    assert "`cowfs restore z.py`" in failure.value.hint and texts(project)["z.py"] == "1\n"


def test_a_word_that_is_no_command_gets_a_suggestion(plain_ws, project, say):
    assert "`cowfs status`" in say("stauts") and "`cowfs checkpoint`" in say("commit")
    assert "Unmount" in say("umount", "--help") and "--stat" in say("help", "diff")
    assert 'named "list"' in real("checkpoint", "list", cwd=project).stderr


def test_every_command_has_a_group_in_the_help(say):
    shown = say("--help")
    assert menu.UNGROUPED not in shown, "Add the command to cowfs_cli.menu.GROUPS."
    assert shown.index("Start here:") < shown.index("  rollback ") < shown.index("  annotate ")


def test_a_run_is_found_by_the_start_of_its_id(plain_ws):
    made = [plain_ws.checkpoint(run=run).id for run in ("job", "job-17", "job-28")]
    assert [[c.id for c in plain_ws.log(run=run)] for run in ("job", "job-1", "x")] == [
        made[:1],
        made[1:2],
        [],
    ]
    assert plain_ws.report("job-2").run == "job-28"
    with pytest.raises(cowfs.NotFound, match="ambiguous"):
        plain_ws.log(run="job-")


def test_du_names_what_fills_the_store(plain_ws, project, say):
    megabyte = 1 << 20
    write(project, {f"src/{n}": os.urandom(1000) for n in range(5)})
    for name, size in ("old", 2 * megabyte), ("new", megabyte):
        write(project, {"data/deep/model": os.urandom(size)})
        plain_ws.checkpoint(name)
    sh("cp data/deep/model twin", project)
    usage = plain_ws.du()
    sizes = [
        (one.path, one.bytes // megabyte, one.history_bytes // megabyte) for one in usage.paths
    ]
    assert sizes == [("data/deep/model", 3, 2), ("src", 0, 0)]
    assert [one.checkpoint.name for one in usage.checkpoints] == ["old", "new"]
    assert sum(one.bytes for one in usage.paths) == usage.bytes < usage.store_bytes
    assert len(plain_ws.du("src").paths) == 5 and "data/deep/model" in say("du")
    with pytest.raises(cowfs.NotFound):
        plain_ws.du("typo")


def test_unmount_all_goes_on_past_a_folder_in_use(ws, project, tmp_path):
    write(project, {"kept": "1"})
    ws.fork("side", path=tmp_path / "side")
    ws.mount_at("@", tmp_path / "view")
    wait = [sys.executable, "-c", "input()"]
    with subprocess.Popen(wait, cwd=tmp_path / "side", stdin=subprocess.PIPE) as user:
        done = real("unmount", "--all", cwd=tmp_path / "side", status=1)
        user.communicate(b"\n")
    assert done.stdout.count("Unmounted") == 2 and texts(project) == {"kept": "1"}
    assert f"{user.pid} (" in done.stderr and "unmount --all" not in done.stderr
    watched = cowfs.Workspace.watch(project)
    assert cowfs.unmount_all() == cowfs.Unmounted([tmp_path / "side"], [project], [])
    assert watched.mode == "plain"


def test_a_failed_step_says_how_to_get_its_work_back(plain_ws, project):
    script = "echo 1 >work; false"
    said = real("run", "--atomic", "--", "sh", "-c", script, cwd=project, status=1).stderr
    assert texts(project) == {}
    sh(said.split("`")[1], project)
    assert texts(project) == {"work": "1\n"}


def test_conflicts_in_an_ignored_folder_are_one_line(installed, project):
    step = installed.head
    sh("for f in deps/* z.py; do echo later >$f; done", project)
    with pytest.raises(cowfs.Conflict) as conflict:
        installed.revert(step)
    lines = conflict.value.message.splitlines()[1:]
    assert [line.split(":")[0] for line in lines] == ["  z.py", "  deps/"]
    assert len(conflict.value.paths) == 41 and "-- PATH" in conflict.value.hint


def test_messages_say_what_happened(installed, tmp_path, say):
    add = "replica", "add", "disk", str(tmp_path / "disk"), "--no-encrypt"
    assert "Added" in say(*add) and "Updated" in say(*add, "--rpo", "5m")
    installed.replicas.push("disk")
    purged = say("purge", "notes.md", "--replicas")
    assert "from the replica disk" in purged and "Freed 0 B" not in purged
    slow = say("effect", "run", "--key", "k", "--timeout", "1s", "--", "sleep", "9")
    assert "timed out after 1 s" in slow and "check" not in slow


@pytest.mark.skipif(os.geteuid(), reason="mounting a tmpfs needs root")
def test_a_warning_is_not_repeated(project):
    script = "mkdir data; mount -t tmpfs none data; cowfs mount"
    said = sh(f"unshare --mount bash -ec '{script}'", project, check=False)
    assert (said.returncode, said.stderr.count("Not covered")) == (3, 1)


def test_a_cut_text_says_that_it_was_cut():
    assert shortened("node server.js --port 3000", 20) == "node server.js …"
    assert (shortened("x" * 30, 20), shortened("x" * 20, 20)) == ("x" * 19 + "…", "x" * 20)
