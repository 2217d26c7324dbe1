"""`cowfs effect` and `cowfs lease`, with real processes."""

import re
import subprocess
from pathlib import Path

import pytest

import cowfs
from support import BIN, cli, cli_json, eventually, sh


def states(ws):
    return {effect.key: effect.state for effect in ws.effects.list()}


def test_effects_are_not_repeated_on_resume(ws, tmp_path):
    outside = tmp_path / "outside"
    first = ["effect", "run", "--key", "k1", "--", "sh", "-c", f"echo k1 | tee -a {outside}"]
    second = ["effect", "run", "--key", "k2", "--", "sh", "-c", f"echo k2 >> {outside}; cat"]
    ws.checkpoint("a")
    cli(*first, cwd=ws.path)
    with subprocess.Popen([BIN / "cowfs", *second], cwd=ws.path, stdin=subprocess.PIPE) as victim:
        eventually(lambda: "k2" in outside.read_text())
        victim.kill()
        victim.wait()
        assert states(ws) == {"k1": "confirmed", "k2": "unknown"}
    assert "'k2' (unknown)" in cli("rollback", "a", cwd=ws.path, status=3).stderr
    listed = cli_json("rollback", "a", "--force", cwd=ws.path)["effects"]
    assert {effect["key"]: effect["state"] for effect in listed} == states(ws)
    fork = ws.fork("retry", tmp_path / "retry")
    for folder in ws.path, fork.path:
        assert cli(*first, cwd=folder).stdout == "k1\n"
        assert "unknown" in cli(*second, cwd=folder, status=125).stderr
    assert outside.read_text() == "k1\nk2\n"


def test_a_check_waits_for_a_command_that_outlived_cowfs(plain_ws):
    script = "touch started; read go; echo paid >> ledger"
    words = ["effect", "run", "--key", "k", "--check", "test -e ledger", "--", "sh", "-c", script]
    with subprocess.Popen([BIN / "cowfs", *words], cwd=plain_ws.path, stdin=subprocess.PIPE) as run:
        eventually((plain_ws.path / "started").exists)
        run.kill()
        run.wait()
        with pytest.raises(cowfs.Unsettled, match="still runs"):
            plain_ws.effects.check("k", wait=0)
    assert plain_ws.effects.run("k", ["sh", "-c", script]).replayed
    assert (plain_ws.path / "ledger").read_text() == "paid\n"


def test_a_timeout_or_a_failing_status_is_unknown_and_a_missing_command_has_failed(plain_ws):
    effects = plain_ws.effects
    assert effects.run("slow", ["sh", "-c", "sleep 60 & wait"], timeout=0.1).returncode == 124
    assert (
        effects.run("bad", ["sh", "-c", "printf '\\377'; exit 7"], check="exit 2").returncode == 7
    )
    cli("effect", "run", "--key", "typo", "--", "./missing", cwd=plain_ws.path, status=127)
    assert states(plain_ws) == {"slow": "unknown", "bad": "unknown", "typo": "failed"}
    with pytest.raises(cowfs.Unsettled, match="cannot tell"):
        effects.check("bad")
    assert effects.check("slow", "false").state == "failed"
    effects.confirm("bad")
    again = effects.run("bad", ["sh", "-c", "printf '\\377'; exit 7"])
    assert (again.replayed, again.stdout, again.returncode) == (True, b"\xff", 0)


def test_only_the_start_of_long_output_is_kept(plain_ws):
    for _ in range(2):
        result = plain_ws.effects.run("k", ["head", "-c", "3000000", "/dev/zero"])
        assert (len(result.stdout), result.truncated) == (256 << 10, True)


def test_a_failed_compensation_stops_the_older_ones(plain_ws):
    effects = plain_ws.effects
    effects.run("old", ["true"], compensate='echo "$COWFS_EFFECT_KEY" >> undone')
    effects.run("new", ["true"], compensate="exit 1")
    with pytest.raises(cowfs.Unsettled, match="exited with 1"):
        effects.compensate("old", "new")
    assert states(plain_ws)["old"] == "confirmed"
    effects.confirm("compensate:new")
    cli("effect", "compensate", "old", "new", cwd=plain_ws.path)
    assert (plain_ws.path / "undone").read_text() == "old\n"


def test_a_script_goes_step_by_step_and_its_text_stays_text(plain_ws):
    done = sh(
        r"""
        key=$'pay \e[31m[b]'
        token=$(cowfs lease acquire bank --owner me --json | grep -o '"token": [0-9]*' | cut -c10-)
        cowfs effect prepare "$key" --target bank --token $token --request 5 --holder $$
        cowfs effect confirm "$key" --reply ch_81
        cowfs effect prepare "$key" --request 5 || echo "status $?"
        cowfs effect show "$key"
        cowfs effect list
        """,
        plain_ws.path,
    )
    assert "status 3" in done.stdout and "ch_81" in done.stdout and "[b]" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr


def test_a_check_is_never_run_in_another_folder(plain_ws):
    (plain_ws.path / "job").mkdir()
    plain_ws.effects.run("k", ["false"], check="test -e ledger", cwd="job")
    (plain_ws.path / "job").rmdir()
    with pytest.raises(cowfs.NotStarted, match="job"):
        plain_ws.effects.check("k")
    assert states(plain_ws) == {"k": "unknown"}


def test_the_manuals_commands_run_as_printed(plain_ws):
    manual = (Path(__file__).parents[2] / "docs" / "effects.md").read_text()
    done = sh("".join(re.findall(r"```sh\n(.*?)```", manual, re.S)), plain_ws.path)
    assert "files rolled back" in done.stdout and "this is a replay" in done.stderr
    assert states(plain_ws) == dict.fromkeys(["invoice:42", "pay:42", "migrate:12"], "confirmed")
