import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import cowfs
from support import cli, cli_json, kill, sh, texts, write


def script(text):
    return ["sh", "-c", text]


def test_run_imports_a_new_folder_and_leaves_it_plain(project):
    write(project, {"a": "1"})
    done = cli("run", "--", *script("echo out; echo 2 > a; exit 7"), cwd=project, status=7)
    assert done.stdout == "out\n"
    assert not os.path.ismount(project) and texts(project) == {"a": "2\n"}
    ws = cowfs.Workspace.open(project)
    assert ws.resolve().meta["status"] == "7"
    assert ws.cat("@~1", "a") == b"1"


def test_the_checkpoint_of_a_command_holds_that_command_alone(ws):
    write(ws.path, {"earlier": "x"})
    result = ws.run(["touch", "a b"], run="job", owner="agent", meta={"k": "v"})
    assert [change.path for change in ws.show(result.after).changes] == ["a b"]
    after = result.after
    assert (after.message, after.run, after.owner) == ("touch 'a b'", "job", "agent")
    assert after.meta["k"] == "v" and after.parents == (result.before.id,)


def test_what_is_kept_and_what_is_rolled_back(ws):
    cases = [
        ("exit 0", {"test": "true"}, 0, False, True),
        ("exit 0", {"test": "exit 5"}, 5, True, False),
        ("exit 0", {"test": ["no-such-program"]}, 127, True, False),
        ("exit 3", {}, 3, False, None),
        ("exit 3", {"atomic": True}, 3, True, None),
        ("exit 3", {"test": "true"}, 3, True, None),
        ("kill -9 $$", {"atomic": True}, 137, True, None),
    ]
    for number, (ending, options, status, undone, verified) in enumerate(cases):
        result = ws.run(script(f"echo x > f{number}; {ending}"), **options)
        seen = result.returncode, result.rolled_back, result.after.verified
        assert seen == (status, undone, verified), (ending, options)
        assert (ws.path / f"f{number}").exists() != undone
        assert ws.cat(result.after, f"f{number}") == b"x\n"
    assert [change.path for change in ws.show("@verified").changes] == ["f0"]


def test_files_that_a_test_writes_are_no_part_of_the_step_and_are_never_lost(ws):
    done = cli("run", "--test", "echo 1 > coverage", "--", "touch", "a", cwd=ws.path)
    assert "the test itself changed coverage" in done.stderr
    assert ws.resolve("@verified").id == ws.head
    assert [change.path for change in ws.show().changes] == ["a"]
    failed = ws.run(["touch", "b"], test="echo why > test.log; false")
    assert texts(ws.path) == {"a": "", "coverage": "1\n"}
    assert ws.cat(failed.rollback.saved, "test.log") == b"why\n"


def test_a_protected_path_fails_the_run_whoever_changes_it(ws):
    write(ws.path, {"tests/t.py": "assert x"})
    ws.config.set("paths.protected", ["tests/"])
    done = cli("run", "--", *script("touch a; : > tests/t.py"), cwd=ws.path, status=1)
    assert "protected paths changed (tests/t.py), so this was rolled back" in done.stderr
    by_test = ws.run(["touch", "a"], test="rm tests/t.py")
    assert (by_test.returncode, by_test.after.verified) == (1, False)
    assert ws.run(["mv", "tests", "elsewhere"]).protected == ["tests/t.py"]
    lifting = f"echo > '{ws.config.file}.off'; cp '{ws.config.file}.off' '{ws.config.file}'"
    assert ws.run(script(f"{lifting}; rm tests/t.py")).rolled_back
    assert texts(ws.path) == {"tests/t.py": "assert x"}
    ws.config.set("paths.protected", ["tests/"])
    assert ws.run(script("touch tests/t.py; mkdir tests/__pycache__; : > tests/__pycache__/t")).ok


def test_an_unsettled_effect_keeps_the_files_and_says_so(ws):
    prepare = "import cowfs; cowfs.Workspace.open().effects.prepare('pay'); open('a', 'w')"
    done = cli(
        "run", "--test", "exit 9", "--", sys.executable, "-c", prepare, cwd=ws.path, status=9
    )
    assert "the files are kept" in done.stderr and "cowfs effect confirm pay" in done.stderr
    assert (ws.path / "a").exists()
    assert any("was not rolled back" in item for item in ws.report().open_items)


def test_a_rollback_names_the_effects_that_stay(ws):
    send = "import cowfs; cowfs.Workspace.open().effects.once('mail:1', lambda: 1); open('a', 'w')"
    done = cli("run", "--test", "false", "--", sys.executable, "-c", send, cwd=ws.path, status=1)
    assert "stay in force" in done.stderr and "mail:1" in done.stderr and not done.stdout
    assert texts(ws.path) == {}


def test_effects_from_before_the_command_are_no_part_of_its_rollback(ws):
    ws.effects.once("mail", lambda: 1)
    ws.effects.prepare("pay")
    result = ws.run(["touch", "a"], test="false")
    assert result.rolled_back and result.rollback.effects == []


def test_the_command_gets_the_callers_folder_input_and_descriptors(ws):
    (ws.path / "sub").mkdir()
    done = sh("echo in | cowfs run -- sh -c 'pwd; cat - $0' <(echo piped)", ws.path / "sub")
    assert done.stdout == f"{ws.path}/sub\nin\npiped\n"


def test_json_is_one_object_even_when_the_command_prints(ws):
    found = cli_json("run", "--test", "echo t; false", "--", "echo", "c", cwd=ws.path, status=1)
    assert (found["stdout"], found["rolled_back"], found["test_returncode"]) == ("c\nt\n", True, 1)


def test_a_server_left_behind_does_not_hang_a_captured_run(ws):
    result = ws.run(script("cd /; sleep 600 & echo $!"), capture=True)
    kill(int(result.stdout))
    assert result.ok


def test_the_command_may_remove_the_folder_it_runs_in(ws):
    write(ws.path, {"sub/a": "1"})
    assert ws.run(["rm", "-r", "../sub"], cwd="sub", test="false").rolled_back
    assert texts(ws.path) == {"sub/a": "1"}


def test_a_command_that_cannot_start_has_the_shells_status(ws):
    write(ws.path, {"data": ""})
    assert [ws.run([name]).returncode for name in ("./missing", "./data")] == [127, 126]


def test_bad_arguments_are_refused_before_anything_runs(ws):
    touch = ["touch", "a"]
    for command, options in [
        ("touch a", {}),
        ([], {}),
        (["touch", "a\0"], {}),
        (touch, {"test": " "}),
        (touch, {"run": "r" * 201}),
        (touch, {"cwd": ".."}),
        (touch, {"cwd": "missing"}),
    ]:
        with pytest.raises(cowfs.Invalid):
            ws.run(command, **options)
    assert "empty" in cli("run", "--test", "", "--", *touch, cwd=ws.path, status=125).stderr
    assert texts(ws.path) == {}


def test_a_state_file_is_read_after_the_command(ws, tmp_path, caplog):
    state = tmp_path / "state"
    assert ws.run(["touch", "a"], state=state).after.state is None
    assert "no state file" in caplog.text
    ws.run(script(f"echo 2 > {state}"), state=state, test="true")
    assert ws.state("@verified") == b"2\n"


def test_threads_may_run_commands(ws):
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda name: ws.run(["touch", name]).ok, "abc"))
    assert sorted(texts(ws.path)) == ["a", "b", "c"]


def test_a_branch_is_shown_at_the_workspaces_own_path(ws):
    write(ws.path, {"sub/a": "main"})
    ws.fork("try")
    words = script("pwd; echo fork > a")
    done = cli("run", "--branch", "try", "--test", "grep -q fork a", *words, cwd=ws.path / "sub")
    assert done.stdout == f"{ws.path}/sub\n"
    assert texts(ws.path) == {"sub/a": "main"} and ws.cat("try", "sub/a") == b"fork\n"
    cli("run", "--branch", "missing", "true", cwd=ws.path, status=125)
