import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

import cowfs
from cowfs import hooks
from cowfs.effects import journal
from cowfs.harness import events, rules, shell
from cowfs.settings.hooks import DEFAULTS
from cowfs_store.store import Store
from effects.acting import states
from support import cli

PAY = "curl -d amount=5 https://pay.example/charges"
WRITE = "http write https://pay.example/charges"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("git push", ["git push"]),
        ("cd app && A=1 /usr/bin/git -C . push origin main 2>&1 | tail", ["git push"]),
        ("make\nif true; then timeout 5 git \\\n  push; fi", ["git push"]),
        ("bash -lc 'sudo -u ci git \"push\"'", ["git push"]),
        ("git push; npm publish", ["git push", "publish npm publish"]),
        ("uv run python -m twine upload dist/*", ["publish twine upload"]),
        (PAY, [WRITE]),
        ("curl -sSX POST 'https://me:secret@pay.example/charges?key=secret'", [WRITE]),
        ("curl --request DELETE https://pay.example/charges", [WRITE]),
        (f'id="$({PAY})"', [WRITE]),
        ("cat > x <<'EOF'\nit's\ngit push\nEOF\ncargo publish", ["publish cargo publish"]),
        ("git push --dry-run", []),
        ("git stash push", []),
        ("git commit -m 'then; git push' # git push", []),
        ("echo git push", []),
        ("curl -fsSL https://pay.example/charges", []),
        ("curl -G -d q=1 https://pay.example/charges", []),
        ("cowfs effect run --key k -- git push", []),
    ],
)
def test_the_default_rules(agent_in, command, expected):
    agent = agent_in("/")
    call = events.parse(hooks.HARNESSES["claude"], agent.event(agent.call(command)).encode())
    assert [f"{a.label} {a.target}".strip() for a in rules.actions(call, DEFAULTS)] == expected


@given(st.text("ab -c'\"\\\n;<>$()`#=\x0b"))
def test_any_text_can_be_read_as_a_script(script):
    assert all(commands := [*shell.commands(script)])
    assert all(command in commands for command in shell.detached(script))


@pytest.fixture
def rolled_back(ws, agent):
    agent.does(PAY, "touch receipt")
    (effect,) = ws.rollback("@~1").effects
    assert (effect.state, effect.run) == ("confirmed", "session-1")
    assert ws.effects.request(effect.key) == f"Bash: {PAY}"


def test_claude_code_asks_about_a_repeat_until_one_is_made(ws, agent, rolled_back):
    other = agent.call(f"{PAY}/other")
    assert "permissionDecision" not in agent.send(other).stdout
    agent.send(other, 1)
    declined = json.loads(agent.send(agent.call(PAY)).stdout)["hookSpecificOutput"]
    assert declined["permissionDecision"] == "ask"
    assert "pay.example/charges" in declined["permissionDecisionReason"]
    assert ws.effects.list(only_open=True) == []
    agent.send(agent.call(PAY), permission_mode="bypassPermissions", status=2)

    accepted = agent.call(PAY)
    assert "ask" in agent.send(accepted).stdout
    agent.send(accepted, 1)
    assert states(ws) == ["confirmed", "confirmed", "failed", "failed", "confirmed"]
    assert agent.send(agent.call(PAY)).stdout == ""


@pytest.mark.parametrize("harness", ["codex", "cursor"])
def test_other_harnesses_wait_for_consent_to_each_repeat(ws, agent_in, rolled_back, harness):
    agent = agent_in(ws.path, harness)
    cli("hook", "allow", held_repeat(agent), cwd=ws.path)
    agent.does(PAY, "touch receipt")
    assert states(ws) == ["confirmed", "failed", "confirmed"]

    ws.rollback("@~1")
    agent.send(agent.call(PAY), status=2)
    with pytest.raises(cowfs.Refused):
        hooks.allow(ws, ws.effects.list()[0].key)


def held_repeat(agent):
    return re.search("hook allow (.*?)`", agent.send(agent.call(PAY), status=2).stderr)[1]


def test_a_note_that_reads_like_consent_is_none(ws, agent_in, rolled_back):
    agent = agent_in(ws.path, "codex")
    ws.effects.fail(held_repeat(agent), note="not run: the user allows one repeat")
    agent.send(agent.call(PAY), status=2)


def test_consent_in_an_entry_that_has_only_a_note_is_honoured_once(ws, agent_in, rolled_back):
    agent = agent_in(ws.path, "codex")
    key = held_repeat(agent)
    with Store.open(ws.store).catalogue.writing(ws.id) as rows:
        last = journal.get(rows, key)
        effect = structs.replace(last.effect, note="not run: the user allows one repeat")
        entry = journal.draft(rows, "failed", ws.branch, effect=effect)
        journal.append(rows, structs.replace(last, entry=entry, declared=None))
        assert b"declared" not in rows.values(journal.LINK)[-1].body
    agent.does(PAY, "touch receipt")
    ws.rollback("@~1")
    agent.send(agent.call(PAY), status=2)


def test_an_event_that_comes_twice_is_one_effect_but_a_replayed_call_is_a_repeat(ws, agent):
    start, call = ws.head, agent.call("git push")
    for phase in 0, 0, 1, 1:
        agent.send(call, phase)
    assert states(ws) == ["confirmed"]
    ws.rollback(start)
    assert "ask" in agent.send(call).stdout


def test_the_journal_does_not_say_that_a_first_call_was_declared_distinct(ws, agent):
    agent.send(agent.call("npm publish"))
    assert [(effect.state, effect.note) for effect in ws.effects.list()] == [("prepared", "")]


def test_an_unanswered_call_stops_no_work_and_is_easy_to_settle(ws, agent):
    start = ws.head
    agent.send(agent.call("git push"))
    agent.does("touch more")
    refusal = cli("rollback", start, cwd=ws.path, status=3).stderr
    cli(*re.search("`cowfs (effect fail .*?)`", refusal)[1].split(), cwd=ws.path)
    assert ws.rollback(start).effects == []


@pytest.mark.parametrize(
    ("harness", "phase", "fields", "state"),
    [
        ("claude", 2, {"error": "Exit code 1"}, "unknown"),
        ("gemini", 1, {"tool_response": {"llmContent": "Output: no\nExit Code: 1"}}, "unknown"),
        ("gemini", 1, {"tool_response": {"llmContent": "Output: ok\nExit Code: 0"}}, "confirmed"),
        ("cursor", 1, {"tool_output": '{"exitCode": 128}'}, "unknown"),
        ("cursor", 2, {"failure_type": "permission_denied"}, "failed"),
    ],
)
def test_a_failed_tool_may_have_acted(plain_ws, agent_in, harness, phase, fields, state):
    agent = agent_in(plain_ws.path, harness)
    agent.send(call := agent.call("git push"))
    agent.send(call, phase, **fields)
    assert states(plain_ws) == [state]


def test_rules_from_the_settings_apply_at_once(ws, agent):
    agent.does("true")
    ws.config.file.parent.mkdir(exist_ok=True)
    ws.config.file.write_text(
        "[hooks]\ndefault_rules = false\n"
        '[[hooks.rules]]\nlabel = "déploiement"\ncommand = "make deploy-*"\ntarget = "prod"\n'
        '[[hooks.rules]]\nlabel = "mail"\ntool = "mcp__mail__send*"\n',
        encoding="utf-8-sig",
        newline="\r\n",
    )
    agent.does("make -j4 deploy-eu && git push", "true")
    agent.send(agent.call(tool="mcp__mail__send_message", to="a@example.invalid"))
    assert [(e.label, e.target) for e in ws.effects.list()] == [
        ("déploiement", "prod"),
        ("mail", ""),
    ]

    ws.config.file.write_text("[hooks")
    call = agent.call("make")
    assert str(ws.config.file) in agent.send(call, status=2).stderr
    agent.send(call, 1, status=2)
    assert ws.resolve().message == "Bash: make"
