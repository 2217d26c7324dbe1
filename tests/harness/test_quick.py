import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cowfs
from cowfs import quick
from support import cli, cli_json, write

SLOW = {"re", "json", "socket", "typing", "pathlib", "click", "msgspec", "enum", "collections"}


def imported_by(*words, cwd, input=""):
    script = "from cowfs_cli.entry import main; main()"

    def imports(*arguments):
        command = [sys.executable, "-X", "importtime", "-c", *arguments]
        done = subprocess.run(command, cwd=cwd, input=input, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}

    return imports(script, *words) - imports("pass")


def test_the_common_calls_import_nothing_slow(tmp_path, agent_in, monkeypatch):
    monkeypatch.setenv("COWFS_HOME", str(tmp_path / ("störe: 100% " + "long" * 30)))
    (folder := tmp_path / "my prö\\ject").mkdir()
    ws = cowfs.Workspace.mount(folder)
    for agent in agent_in(folder), agent_in(tmp_path):
        agent.does("true")
        for phase in 0, 1:
            event = agent.event(agent.call("make"), phase)
            assert not SLOW & imported_by("hook", "claude", cwd=agent.folder, input=event)
    assert not SLOW & imported_by("checkpoint", cwd=folder)
    words = "-C", folder, "checkpoint", "good", "--run", "session-1", "--json"
    assert not SLOW & imported_by(*words, cwd=tmp_path)
    assert [c.name or c.message for c in ws.log(limit=2)] == ["good", "Bash: make"]


@pytest.mark.parametrize(
    "words",
    [(), ("-m", "déjà vu", "--meta", "a=b=c", "--external", "db=1", "--owner", "me", "--run", "7")],
)
def test_a_quick_checkpoint_prints_what_the_full_command_does(ws, words):
    results = []
    for before in ("--store", ws.store), ():
        write(ws.path, {"file": str(before)})
        results.append(taken := cli_json(*before, "checkpoint", *words, cwd=ws.path))
        assert cli("checkpoint", cwd=ws.path).stdout == f"{taken['id']}\n" == f"{ws.head}\n"
    same = dict.fromkeys(["id", "parents", "time"])
    assert list((results[0] | same).items()) == list((results[1] | same).items())


def test_refusals_and_configured_commands_are_those_of_the_full_command(ws):
    cli("checkpoint", "good", cwd=ws.path)
    quickly = cli("checkpoint", "good", "--json", cwd=ws.path, status=1)
    fully = cli("--store", ws.store, "checkpoint", "good", "--json", cwd=ws.path, status=1)
    assert (quickly.stdout, quickly.stderr) == (fully.stdout, fully.stderr)
    cli("checkpoint", "a~1", cwd=ws.path, status=2)
    ws.config.set("checkpoint.before", "echo rows > dump")
    cli("checkpoint", "dumped", cwd=ws.path)
    assert [change.path for change in ws.diff("good", "dumped")] == ["dump"]


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )
)
def test_its_json_is_that_of_the_standard_library(value):
    assert quick.dumps(value) == json.dumps(value)
    assert quick.loads(json.dumps(value, indent=1, ensure_ascii=False)) == value
