"""Calls that are denied, go on in the background or are cut off, and what harnesses omit."""

import json
import os
import pty
import re
import subprocess

import pytest

import cowfs
from cowfs.harness import shell
from effects.acting import states
from support import BIN, cli, cli_json, write


@pytest.mark.parametrize("kind", ["ws", "plain_ws"])
def test_a_denied_push_blocks_no_rollback_and_is_no_step(request, agent_in, kind):
    ws = request.getfixturevalue(kind)
    agent, start = agent_in(ws.path), ws.head
    for command in "git push", "rm -r src":
        agent.send(call := agent.call(command))
        assert agent.send(call, hook_event_name="PermissionDenied", reason="rule").stdout == ""
    assert states(ws) == ["failed"]
    assert [checkpoint for checkpoint in ws.log() if checkpoint.kind == "step"] == []
    assert ws.rollback(start).effects == []


def test_a_refusal_says_what_to_do_about_a_call_that_was_declined_by_hand(plain_ws, agent_in):
    agent, start = agent_in(plain_ws.path), plain_ws.head
    agent.send(agent.call("git push"))
    with pytest.raises(cowfs.Unsettled, match="for 'git push'") as caught:
        plain_ws.rollback(start)
    assert re.search("effect fail claude:.*declined", caught.value.hint)


def test_installing_again_adds_the_events_that_an_earlier_install_lacks(tmp_path):
    entry = {"hooks": [{"type": "command", "command": "/old/cowfs hook claude", "timeout": 600}]}
    events = "PreToolUse", "PostToolUse", "PostToolUseFailure"
    path = tmp_path / "home/.claude/settings.json"
    write(path.parent, {path.name: json.dumps({"hooks": {event: [entry] for event in events}})})
    entry["hooks"][0]["command"] = cli_json("hook", "install", "claude", cwd=tmp_path)["command"]
    assert json.loads(path.read_text())["hooks"] == {
        event: [entry] for event in (*events, "PermissionDenied", "UserPromptSubmit")
    }
    cli("hook", "uninstall", "claude", cwd=tmp_path)
    assert json.loads(path.read_text()) == {}


def gemini_says(text):
    return {"llmContent": f"<untrusted_context>\n{text}\n</untrusted_context>"}


@pytest.mark.parametrize(
    ("harness", "arguments", "response", "note"),
    [
        ("claude", {"run_in_background": True}, {}, "background"),
        ("claude", {}, {"backgroundTaskId": "b1", "timedOutAfterMs": 120000}, "background"),
        ("claude", {}, {"stdout": "", "interrupted": True}, "cut off"),
        ("claude", {"run_in_background": False}, {"stdout": "", "interrupted": False}, ""),
        ("gemini", {"is_background": True}, {}, "background"),
        ("gemini", {}, gemini_says("Command moved to background (PID: 7)."), "background"),
        ("gemini", {}, gemini_says("Command was automatically cancelled because"), "cut off"),
        ("gemini", {}, gemini_says("Command was cancelled by user before"), "cut off"),
        ("gemini", {}, gemini_says("Output: (empty)\nSignal: 9"), "failed"),
        ("gemini", {}, gemini_says("Output: Command moved to background"), ""),
        ("codex", {}, "command timed out after 10000 milliseconds\n", "cut off"),
        ("cursor", {"is_background": True}, "{}", "background"),
    ],
)
def test_only_a_command_that_ended_is_confirmed(
    plain_ws, agent_in, harness, arguments, response, note
):
    agent = agent_in(plain_ws.path, harness)
    agent.send(call := agent.call("git push", **arguments))
    agent.send(call, 1, tool_response=response)
    (effect,) = plain_ws.effects.list()
    assert (effect.state, note in effect.note) == ("unknown" if note else "confirmed", True)


@pytest.mark.parametrize(
    ("script", "left"),
    [
        ("a && b 2>&1 |& c &>log", ""),
        ("nohup a >log 2>&1 &", "a"),
        ("a; b | c & d", "bc"),
        ("a &&\n b &", "ab"),
        ("a\n(b; c) &", "bc"),
        ("a; { b; c & }", "c"),
        ("if a; then b; fi & c", "ab"),
        ("a & b & wait", ""),
        ("sh -c 'a; b &'; setsid -f c; wait", "bc"),
        ("a 'x & y'", ""),
    ],
)
def test_the_commands_that_a_shell_leaves_running(script, left):
    assert "".join(w[0] for w in shell.detached(script) if len(w[0]) == 1) == left


def test_an_action_that_the_shell_leaves_running_is_unknown(plain_ws, agent_in):
    agent_in(plain_ws.path).does("npm publish & git push", "true")
    assert states(plain_ws) == ["unknown", "confirmed"]


def codex_transcript(path, session, call, workdir, exit_code=0):
    arguments = json.dumps({"cmd": call["tool_input"]["command"], "workdir": str(workdir)})
    payloads = [
        {"cwd": str(session)},
        {"type": "function_call", "call_id": "another", "arguments": '{"workdir": "/"}'},
        {"type": "function_call", "call_id": call["tool_use_id"], "arguments": arguments},
        {"item": {"type": "CommandExecution", "id": call["tool_use_id"], "exit_code": exit_code}},
    ]
    lines = [json.dumps({"payload": payload}) for payload in payloads]
    path.write_text("\n".join([*lines, lines[2][:-20]]))
    return call | {"transcript_path": str(path)}


@pytest.mark.parametrize("cwd_is_the_commands", [False, True])
@pytest.mark.parametrize("started_inside", [False, True])
def test_codex_is_covered_in_the_commands_folder_and_in_the_sessions(
    ws, agent_in, tmp_path, cwd_is_the_commands, started_inside
):
    session, workdir = (ws.path, "..") if started_inside else (tmp_path, "project")
    agent = agent_in((session / workdir).resolve() if cwd_is_the_commands else session, "codex")
    call = codex_transcript(tmp_path / "rollout.jsonl", session, agent.call("make"), workdir)
    write(ws.path, {"precious": "mine"})
    agent.send(call)
    assert ws.diff() == []
    agent.send(call, 1)
    assert ws.resolve().message == "Bash: make"


def test_a_command_that_failed_in_codex_is_not_confirmed(plain_ws, agent_in, tmp_path):
    agent, path = agent_in(plain_ws.path, "codex"), tmp_path / "rollout.jsonl"
    for exit_code in 128, 0, None:
        call = codex_transcript(path, plain_ws.path, agent.call("git push"), ".", exit_code)
        if exit_code is None:
            path.write_bytes(b'\xff[]\n"' + call["tool_use_id"].encode() + b'"')
        agent.send(call)
        agent.send(call, 1, tool_response="")
    assert states(plain_ws) == ["unknown", "confirmed", "confirmed"]


@pytest.mark.parametrize(
    ("words", "at_terminal", "asks"),
    [((), True, True), (("-p", "go"), True, False), ((), False, False)],
)
def test_gemini_asks_about_a_repeat_if_somebody_can_answer(
    plain_ws, agent_in, tmp_path, monkeypatch, words, at_terminal, asks
):
    agent, start = agent_in(plain_ws.path, "gemini"), plain_ws.head
    agent.does("git push", "true")
    plain_ws.rollback(start)
    for name in "CI", "GITHUB_ACTIONS":
        monkeypatch.delenv(name, raising=False)
    event = agent.event(call := agent.call("git push"))
    write(tmp_path, {"gemini": f"({BIN}/cowfs hook gemini <event >reply); exit", "event": event})
    ours, terminal = pty.openpty()
    stream = terminal if at_terminal else subprocess.DEVNULL
    command = ["sh", "./gemini", *words]
    done = subprocess.run(command, cwd=tmp_path, stdin=stream, stdout=stream, timeout=60)
    os.close(ours), os.close(terminal)

    assert (done.returncode, states(plain_ws)) == (0 if asks else 2, ["confirmed", "failed"])
    if asks:
        reply = json.loads((tmp_path / "reply").read_text())
        assert (reply["decision"], "git push" in reply["systemMessage"]) == ("ask", True)
        agent.send(call, 1)
        assert states(plain_ws)[-1] == "confirmed"
        assert agent.send(call).stdout == ""


@pytest.mark.parametrize(
    ("last_line", "state"),
    [
        ("<shellId: 0 completed with exit code 0>", "confirmed"),
        ("<shellId: 0 completed with exit code 10>", "unknown"),
        ("<command started in background with shellId: 1>", "unknown"),
    ],
)
def test_copilot_tells_how_a_command_ended_in_its_last_line(plain_ws, agent_in, last_line, state):
    agent = agent_in(plain_ws.path, "copilot")
    agent.send(call := agent.call("git push"))
    agent.send(call, 1, tool_result={"text_result_for_llm": f"with exit code 1>\n{last_line}"})
    assert [effect.state for effect in plain_ws.effects.list()] == [state]
