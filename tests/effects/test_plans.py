"""The exact checker, as effects and edits meet it."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import cowfs
from support import cli, cli_json, sh

MANUAL = (Path(__file__).parents[2] / "docs" / "plans.md").read_text()
RELEASE, MORE = re.findall(r"```toml\n(.*?)```", MANUAL, re.S)


def act(ws, name):
    return ws.effects.once(f"{name}:42", lambda: name)


def next_up(ws):
    return next(branch.next for branch in ws.plan.show().branches if branch.name == ws.branch)


@pytest.fixture
def release(tmp_path):
    (tmp_path / "release.toml").write_text(RELEASE)
    (tmp_path / "more.toml").write_text(MORE)
    return tmp_path / "release.toml"


def test_the_manuals_first_plan_runs_as_printed(ws, release):
    (ws.path / "release.toml").write_text(RELEASE)
    (ws.path / "approve.sh").write_text("#!/bin/sh\necho approved\n")
    (ws.path / "approve.sh").chmod(0o755)
    assert "approved" in sh(re.search(r"```sh\n(.*?)```", MANUAL, re.S)[1], ws.path).stdout
    refusal = cli_json("fork", "other", cwd=ws.path, status=3)
    assert "the policy allows at most 1 of 'deploy'" in refusal["error"]
    assert "--group" in refusal["hint"]
    proof = shlex.split(re.search("Proof: `cowfs (.*)`", refusal["hint"])[1])
    assert cli_json(*proof, cwd="/")["verdict"] == "reject"
    assert cli_json("plan", "extend", release.with_name("more.toml"), cwd=ws.path)["rules"]


def test_effects_follow_the_plan(plain_ws, release):
    act(plain_ws, "approve")
    assert plain_ws.plan.set(release).log == ["approve"]
    for name, why in ("announce", "does not have it next"), ("stranger", "no action with key"):
        with pytest.raises(cowfs.Refused, match=why):
            act(plain_ws, name)
    for name in "approve", "blue", "announce":
        act(plain_ws, name)
    with pytest.raises(cowfs.Refused):
        act(plain_ws, "green")
    assert [effect.label for effect in plain_ws.effects.list()] == ["", "deploy", "announce"]
    assert plain_ws.effects.compensate("announce:42", action=lambda: None)[0].state == "compensated"


def test_a_rollback_to_before_the_choice_is_rejected_with_a_proof_even_if_forced(ws, release):
    ws.plan.set(release)
    act(ws, "approve")
    ws.checkpoint("open")
    act(ws, "blue")
    ws.checkpoint("chosen")
    act(ws, "announce")
    with pytest.raises(cowfs.Rejected, match="'green'") as refusal:
        ws.rollback("open", force=True)
    assert "\0" not in refusal.value.hint
    assert ws.plan.check_proof(refusal.value.certificate).verdict == "reject"
    ws.rollback("chosen")
    assert next_up(ws) == ["announce"]
    assert ws.effects.entries()[-1].facts["mode"] == "exact"
    ws.rollback("@saved", force=True)
    assert next_up(ws) == []


def test_unfinished_work_is_dropped_only_with_consent(plain_ws):
    plain_ws.plan.set({"version": 1, "plan": "a", "actions": {"a": {"key": "a:42"}}})
    start = plain_ws.checkpoint("start")
    for refused in lambda: plain_ws.rollback(start), plain_ws.plan.clear:
        with pytest.raises(cowfs.Refused, match="unfinished"):
            refused()
    plain_ws.rollback(start, force=True)
    plain_ws.plan.clear(force=True, dry_run=True)
    assert plain_ws.plan.show()
    plain_ws.plan.clear(force=True)
    assert plain_ws.plan.show() is None


def test_the_first_rival_to_act_wins(plain_ws, release):
    plain_ws.plan.set(release)
    act(plain_ws, "approve")
    one, two = (plain_ws.fork(name, group="site") for name in ("one", "two"))
    act(two, "green")
    with pytest.raises(cowfs.Refused, match="lost group"):
        act(one, "blue")
    with pytest.raises(cowfs.Refused, match="already decided"):
        plain_ws.pick(one)
    plain_ws.pick(two)
    assert next_up(plain_ws) == ["announce"]


def test_a_rule_adds_work_to_a_merge_and_older_branches_stay_outside(plain_ws, release):
    older = plain_ws.fork("older")
    plain_ws.plan.set(release)
    for name in "approve", "blue", "announce":
        act(plain_ws, name)
    plain_ws.plan.extend(release.with_name("more.toml"))
    act(plain_ws, "tag")
    plain_ws.fork("past", from_=plain_ws.checkpoint("tagged"))
    plain_ws.merge("past", rule="audited")
    assert next_up(plain_ws) == ["audit"]
    with pytest.raises(cowfs.Refused):
        act(older, "audit")
    older.rollback()
    plain_ws.delete_branch(older)


def test_a_bad_plan_file_is_named_and_changes_nothing(plain_ws, release):
    release.write_bytes(b"\xef\xbb\xbf" + RELEASE.replace("\n", "\r\n").encode() + b"typo = 1\r\n")
    assert "typo" in cli("plan", "set", release, cwd=plain_ws.path, status=2).stderr
    with pytest.raises(cowfs.TooLarge):
        plain_ws.plan.set("/dev/zero")
    with pytest.raises(cowfs.Invalid, match="Cannot read"):
        plain_ws.plan.set(release.parent)
    assert plain_ws.effects.entries() == []


def test_rewind_lets_a_step_be_retried_but_not_drop_work_twice(plain_ws, release):
    plain_ws.plan.set(release)
    start = plain_ws.checkpoint("start")
    for _ in range(3):
        plain_ws.rollback(start)
    act(plain_ws, "approve")
    with pytest.raises(cowfs.Refused, match="has not waived"):
        plain_ws.rollback(start)


def test_nothing_loads_the_checker_without_a_plan(plain_ws):
    script = (
        "import sys, cowfs, cowfs.mount.daemon\n"
        "ws = cowfs.Workspace.open(sys.argv[1])\n"
        "ws.effects.once('k', lambda: 1), ws.rollback(), ws.status()\n"
        "print('cowfs.effects.exact.search' in sys.modules)"
    )
    words = [sys.executable, "-c", script, plain_ws.path]
    assert subprocess.run(words, capture_output=True, check=True).stdout == b"False\n"


def test_a_search_that_is_too_large_is_refused_before_the_mount_is_asked(ws, release, monkeypatch):
    ws.plan.set(release)
    start = ws.checkpoint("start")
    monkeypatch.setattr("cowfs.effects.exact.limits.STATES", 1)  # In this process only.
    with pytest.raises(cowfs.TooLarge):
        ws.rollback(start, force=True)
