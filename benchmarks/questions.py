"""Blame, and whether log, status and undo slow down as history grows."""

import json
import random
from functools import partial

import cowfs
from benchmarks.harness import Bench, file_name, in_turn, sh
from cowfs import hooks

VERSIONS, LINES, FILES, STEPS_IN_A_TURN = 200, 2000, 1000, 10
BLAME_SECONDS = 2


def send(workspace: cowfs.Workspace, name: str, **fields: object) -> None:
    event = {"hook_event_name": name, "session_id": "1", "cwd": str(workspace.path)} | fields
    reply = hooks.handle("claude", json.dumps(event).encode())
    assert not reply.returncode, reply.stderr


def with_history(bench: Bench, steps: int) -> cowfs.Workspace:
    """An agent's steps, in turns. 200 of them edit three lines of `app.py`, which has 2,000."""
    workspace, dice = bench.mount(bench.tree(FILES)), random.Random(steps)
    lines = [f"line {number}\n" if number % 5 else "\n" for number in range(LINES)]
    call = {"tool_name": "Bash", "tool_input": {"command": "edit"}}
    for step in range(steps):
        if step % STEPS_IN_A_TURN == 0:
            send(workspace, "UserPromptSubmit", prompt=f"request {step}")
        send(workspace, "PreToolUse", **call)
        if step % max(steps // VERSIONS, 1) == 0:
            for part in range(3):
                lines[dice.randrange(LINES)] = f"step {step}, part {part}\n"
            (workspace.path / "app.py").write_text("".join(lines))
        if step < 2:  # Both histories have the same to show, at their far end.
            (workspace.path / "early").unlink() if step else (workspace.path / "early").touch()
        (workspace.path / file_name(dice.randrange(FILES))).write_text(f"{step}\n")
        send(workspace, "PostToolUse", **call)
    workspace.status()  # It waits for sealing.
    return workspace


def command(workspace: cowfs.Workspace, words: str):
    return partial(sh, f"cowfs {words}", workspace.path, COWFS_HOME=str(workspace.store))


def lose_index(workspace: cowfs.Workspace) -> None:
    for file in workspace.store.glob("branches/*/changed"):
        file.unlink()


def run(bench: Bench) -> None:
    both = [with_history(bench, steps) for steps in (bench.scaled(20_000), VERSIONS)]
    peer = f"{VERSIONS} checkpoints"
    seconds = in_turn(5, *((None, command(ws, "blame app.py")) for ws in both))
    bench.record("`cowfs blame`, 200 versions", seconds[0], BLAME_SECONDS, "the limit", 1)
    bench.record("`cowfs blame`, 200 versions", *seconds, peer)
    for name, action in (
        ("log", lambda ws: ws.history(limit=30)),
        ("status", cowfs.Workspace.status),
    ):
        times = in_turn(21, *((None, partial(action, ws)) for ws in both))
        bench.record(f"`{name}` in Python", *times, peer, 1.5)
    for ws in both:
        ws.undo()
    bench.record("`undo` in Python", *in_turn(11, *((ws.redo, ws.undo) for ws in both)), peer, 1.5)
    commands = {"status": "status", "log PATH": "log early", "log --deleted": "log --deleted"}
    for name, words in commands.items():
        times = in_turn(11, *((None, command(ws, words)) for ws in both))
        bench.record(f"`cowfs {name}`", *times, peer, 1.5)
    times = in_turn(1, *((partial(lose_index, ws), command(ws, "log early")) for ws in both))
    bench.record("`cowfs log PATH` that must make the whole index", *times, peer)
