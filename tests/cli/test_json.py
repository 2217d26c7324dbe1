"""The JSON keys are public, and docs/scripting.md is their list."""

import json
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from cowfs_cli import replica_views
from cowfs_cli.main import cli

DOCS = Path(__file__).parents[2] / "docs"
SESSION = """
mount; checkpoint good --state ../plan.toml; show --state; run -- touch new; annotate @ a=b
pin @; unpin @; log; show; cat @ new; diff good; restore good new; revert @; rollback good
fork a --group g; fork b --group g; merge a --dry-run; pick a; branch list; branch delete a
export @ ../out.tar; import ../out.tar --branch back; workspace list
effect run --key k -- true; effect propose p; effect prepare p; effect confirm p; effect show k
effect erase k; effect compensate p; effect list; effect acknowledge
lease acquire t; lease show t; lease list
plan set ../plan.toml; plan clear --force --dry-run; plan show; plan clear --force; report --list
replica add disk ../disk --no-encrypt; replica push; replica drill; replica prune; replica status
replica fetch; status; status --all; clone ../disk ../copy; unmount ../copy; replica remove
gc; purge new; fsck; doctor; config get; config set timer.interval 5m; config unset timer.interval
hook install claude --project; hook uninstall claude --project; unmount; workspace delete .
"""
LISTS = {
    "diff": ("changes", "Change"),
    "effect list": ("effects", "Effect"),
    "lease list": ("leases", "Lease"),
    "workspace list": ("workspaces", "Workspace"),
    "replica status": ("replicas", "Replica"),
}


def documented():
    """The keys of each shape and each command."""
    keys = {}
    text = (DOCS / "scripting.md").read_text(encoding="utf-8")
    for names, cell in re.findall(r"^\| ([`*].*?) \| (.*) \|$", text, re.M):
        found = set(re.findall("`(.*?)`", cell))
        found = found.union(*(keys[shape] for shape in re.findall(r"\*(\w+)\*", cell)))
        keys |= dict.fromkeys(re.findall("[`*](.*?)[`*]", names), found)
    return keys


def answer(folder, line):
    words, dashes, command = line.partition(" -- ")
    arguments = ["-C", str(folder), *shlex.split(f"{words} --json{dashes}{command}")]
    return json.loads(CliRunner().invoke(cli, arguments, catch_exceptions=False).stdout)


def test_every_command_prints_the_keys_in_the_manual(project):
    plan = re.search("```toml\n(.*?)```", (DOCS / "plans.md").read_text(encoding="utf-8"), re.S)
    (project.parent / "plan.toml").write_text(plan[1])
    keys = documented()
    untried = {name for name in keys if name.islower()}
    for line in re.split("; |\n", SESSION.strip()):
        name = max((name for name in keys if f"{line} ".startswith(f"{name} ")), key=len)
        printed = answer(project, line)
        assert set(printed) == keys[name], line
        assert printed.get("dry_run", False) == ("--dry-run" in line)
        if name in LISTS:
            key, shape = LISTS[name]
            assert set(printed[key][0]) == keys[shape], line
        untried.discard(name)
    assert not untried


def test_a_dry_run_of_pick_names_the_rivals_that_it_then_closes(plain_ws):
    for name in "a", "b":
        plain_ws.fork(name, group="g")
    assert answer(plain_ws.path, "pick a --dry-run")["rivals"] == ["b"]
    done = answer(plain_ws.path, "pick a")
    assert (done["rivals"], done["closed"]) == (["b"], [plain_ws.resolve("b.closed").id])


@pytest.mark.parametrize(("seconds", "text"), [(300, "5m"), (5405, "1h 30m 5s"), (86400, "1d")])
def test_a_span_is_shown_in_the_units_that_options_take(seconds, text):
    assert replica_views.span(seconds) == text
