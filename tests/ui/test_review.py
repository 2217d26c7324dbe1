"""`cowfs ui`, driven by its keys. The agent is played through the real hooks."""

import asyncio
import json
import os
import pty
import select
import shlex
import subprocess
import sys
import termios
import time

import pytest

import cowfs
from cowfs import hooks
from cowfs.plain.folder import Folder
from cowfs_cli.ui.app import Review
from support import BIN, cli, texts, write

LINES = [f"line {number}\n" for number in range(30)]
OLD = "".join(LINES)
NEW = OLD.replace("line 2\n", "top\n").replace("line 27\n", "bottom\n")


def send(ws, name, **fields):
    event = {"hook_event_name": name, "session_id": "1", "cwd": str(ws.path)} | fields
    assert not hooks.handle("claude", json.dumps(event).encode()).returncode


def act(ws, command, files=None, *, prompt=None, remove=()):
    if prompt:
        send(ws, "UserPromptSubmit", prompt=prompt)
    call = {"tool_name": "Bash", "tool_input": {"command": command}, "tool_use_id": command}
    send(ws, "PreToolUse", **call)
    write(ws.path, files or {})
    for name in remove:
        (ws.path / name).unlink()
    send(ws, "PostToolUse", **call)


@pytest.fixture
def session(project):
    write(project, {"app.py": OLD, "notes.md": "mine\n", ".gitignore": "build/\n"})
    ws = cowfs.Workspace.init(project)
    act(ws, "tidy", remove=["notes.md"], prompt="Tidy up")
    act(ws, "git push origin main")
    act(ws, "edit app", {"app.py": NEW}, prompt="Change both ends")
    act(ws, "add other", {"other.py": "other\n"})
    return ws


class Person:
    def __init__(self, app, pilot):
        self.app, self.pilot = app, pilot

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    async def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, self.screen
            await asyncio.sleep(0.02)

    async def does(self, keys, *sees):
        """Press the keys, and wait until all has been read and the screen shows these texts."""
        await self.pilot.press(*keys.split())
        await self.until(
            lambda: (
                not self.app._is_busy("history", "changes")
                and all(text in self.screen for text in sees)
            )
        )


def drive(ws, script, size=(80, 24)):
    async def main():
        async with (app := Review(ws)).run_test(size=size) as pilot:
            await script(Person(app, pilot))

    asyncio.run(main())


def test_turns_effects_and_the_newest_diff_fit_a_small_terminal(session):
    async def script(me):
        await me.does(
            "", "> Change both ends", "> Tidy up", "A other.py", "+top", "u undo turn", "q quit"
        )
        rows = [row[1:31].strip() for row in me.screen.split("\n")]
        assert rows[rows.index("Bash: git push origin main") + 1].split() == [
            *("!", "git", "push", "confirmed")
        ]
        await me.does("right end", "+bottom")
        assert "Timeline" not in me.screen  # A narrow terminal gives the diff all its width.
        await me.does("left ] j j", "An action outside the workspace")
        await me.does("r", "cannot take back an outside effect")
        await me.does("space", "! git push")
        await me.until(lambda: "Bash: tidy" not in me.screen)
        await me.does("?", "Undo the turn", "Go back. Quit.", "Esc close")

    drive(session, script)


def test_a_hunk_then_a_file_then_a_step_are_reverted(session, project):
    async def script(me):
        await me.does("", "+top")
        await me.does(
            "right ] ] ] r", "Revert hunk 2", "┃  +bottom", "M app.py", "--hunk=2 -- app.py"
        )
        assert texts(project)["app.py"] == NEW
        await me.does("y", "Reverted")
        assert texts(project)["app.py"] == OLD.replace("line 2\n", "top\n")
        await me.does("f", "Revert the changes to this path?")
        await me.does("y")
        await me.until(lambda: not me.app._is_busy("edit"))
        assert texts(project)["app.py"] == OLD
        await me.does("left j", "+other")
        await me.does("r", "Revert this step?", "D other.py")
        await me.does("escape")
        assert "other.py" in texts(project)
        await me.does("r", "Revert this step?")
        await me.does("y", "Reverted -1")
        assert "other.py" not in texts(project)

    drive(session, script)


def test_the_command_that_is_shown_does_the_same(session, project):
    async def script(me):
        await me.does("", "+top")
        await me.does("right ] ] r", "Revert hunk 1")
        shown = me.screen.partition("$ cowfs ")[2].partition("┃")[0]
        cli(*shlex.split(shown), cwd=project)

    drive(session, script)
    assert texts(project)["app.py"] == OLD.replace("line 27\n", "bottom\n")


def test_an_earlier_turn_is_undone_and_redone(session, project):
    async def script(me):
        await me.does("", "+top")
        await me.does("] u", "Undo this turn?", "stay in force", "A notes.md")
        await me.does("y", "undone")
        assert (texts(project)["notes.md"], texts(project)["app.py"]) == ("mine\n", NEW)
        await me.does("u", "has been taken back already")
        await me.does("enter")
        await me.does("U", "D notes.md", "y do it")
        await me.does("y", "Redone")
        assert "notes.md" not in texts(project)
        await me.does("home", "redo 1 turn")
        await me.does("u", "was not made by a step")

    drive(session, script)


def test_a_conflict_changes_nothing_until_a_side_is_chosen(session, project):
    write(project, {"app.py": (mine := NEW.replace("top", "by hand"))})

    async def script(me):
        await me.does("", "+top")
        await me.does("u", "Later changes are in the way", "app.py", "m write markers")
        await me.does("o", "cowfs undo --ours", "(conflict)")
        assert texts(project)["app.py"] == mine
        await me.does("y", "Undone")
        assert texts(project)["app.py"] == OLD.replace("line 2\n", "by hand\n")

    drive(session, script)


def test_an_unsettled_effect_refuses_the_undo(session, project):
    send(session, "PreToolUse", tool_name="Bash", tool_input={"command": "npm publish"})

    async def script(me):
        await me.does("", "npm publish prepared")
        await me.does("] u", "That did not work")
        await me.does("y escape")

    drive(session, script)
    assert texts(project)["app.py"] == NEW


def test_searching_and_restoring_what_was_deleted(session, project):
    async def script(me):
        await me.does("", "+top")
        await me.does("/ t i d y space u enter", "search: tidy u", "Bash: tidy")
        assert "both ends" not in me.screen
        await me.does("p o t h enter", "search: *oth*", "A other.py", "+other")
        await me.does("p . . / x enter", "outside the workspace")
        await me.does("d", "D notes.md", "-mine", "r restore")
        await me.does("r", "Restore this path", "A notes.md")
        await me.does("y", "Restored")
        assert texts(project)["notes.md"] == "mine\n"
        (project / "other.py").unlink()
        await me.does("n", "Changes since", "D other.py")
        await me.does("right ] r", "Restore this path")
        await me.does("y", "No file changed")
        assert texts(project)["other.py"] == "other\n"

    drive(session, script)


@pytest.mark.parametrize("mode", ["init", "watch", "mount"])
def test_it_follows_an_agent_but_holds_still_for_a_reader(project, mode):
    ws = getattr(cowfs.Workspace, mode)(project)

    async def script(me):
        await me.does("", "History begins here", "live")
        act(ws, "one", {"a": "first\n"}, prompt="Begin")
        await me.does("", "> Begin", "+first")
        act(ws, "two", {"a": "second\n"})
        await me.does("", "2 steps", "+second")
        await me.does("j j", "+first")
        act(ws, "three", {"b": "third\n"}, prompt="Go on")
        await me.does("", "> Go on", "+first")
        await me.does("home", "+third")

    drive(ws, script)


def test_looking_reads_no_plain_folder_and_writes_nothing(session, project, monkeypatch):
    write(project, {"unsaved": "edit"})
    scans, before = [], session.revision()
    monkeypatch.setattr(Folder, "catch_up", lambda *arguments, **_: scans.append(arguments))

    async def script(me):
        await me.does("", "+top")
        await me.does("j j", "Bash: edit app")
        await me.does("p a p p enter", "M app.py")
        await me.does("d", "-mine")
        await me.does("escape", "live")
        await asyncio.sleep(0.7)

    drive(session, script)
    assert (scans, session.revision()) == ([], before)


def test_users_text_is_never_markup_or_a_control_code(plain_ws):
    nasty = "[b]x[/] [@click=app.quit]\x1b[31m\x9b\u202e"
    shown = r"[b]x[/] [@click=app.quit]\x1b[31m\x9b\u202e"
    name = nasty.replace("/", "") + "\udcff"
    files = {name: f"{nasty}\r\n\t漢字{'字' * 900}\n", ".env": "KEY=hunter2\n", "blob": b"\0"}
    act(plain_ws, nasty, files, prompt=nasty)

    async def script(me):
        await me.does("", f"> {shown}", f"Bash: {shown}", f"+{shown}", "\\xff", "Secret.")
        assert "hunter2" not in me.screen
        await me.does("S", "hunter2")
        await me.does("u", "Undo this turn?", f"> {shown}")
        assert not set("\x1b\x9b\u202e\udcff\r\t") & set(me.screen)
        await me.does("escape")
        await me.pilot.resize_terminal(12, 5)
        await me.does("right j ? escape")

    drive(plain_ws, script, size=(170, 50))


def test_bulk_is_folded_until_it_is_opened(session):
    files = {f"build/{n}.o": "object\n" for n in range(3)} | {"long": "x\n" * 500 + "the end\n"}
    act(session, "make", files, prompt="Build")

    async def script(me):
        await me.does("", "A long")
        await me.does("right end", "build/", "+3", "more lines")
        await me.does("enter")
        await me.does("end", "+object")
        await me.does("home ] enter")
        await me.does("end [ [ [ [ [ [ [ k k k k", "+the end")

    drive(session, script)


def test_older_history_is_read_when_the_cursor_comes_near(plain_ws, monkeypatch):
    monkeypatch.setattr("cowfs_cli.ui.board.PAGE", 15)
    send(plain_ws, "UserPromptSubmit", prompt="Long")
    for number in range(20):
        act(plain_ws, f"step {number}", {"a": f"{number}\n"})

    async def script(me):
        await me.does("", "20 steps", "+19")
        assert len(me.app.timeline.lines) == 16
        await me.does("end")
        await me.until(lambda: len(me.app.timeline.lines) == 22)

    drive(plain_ws, script, size=(80, 12))


def test_the_real_command_draws_and_quits(session, project):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    streams, seen = dict.fromkeys(("stdin", "stdout", "stderr"), theirs), b""
    with subprocess.Popen([BIN / "cowfs", "ui"], cwd=project, **streams) as process:
        try:
            while b"+top" not in seen:
                assert select.select([ours], [], [], 60)[0], seen
                seen += os.read(ours, 1 << 16)
            os.write(ours, b"q")
            while process.poll() is None:
                if select.select([ours], [], [], 0.05)[0]:
                    os.read(ours, 1 << 16)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert process.returncode == 0


def test_without_a_terminal_or_the_extra_it_says_what_to_do(plain_ws, project):
    assert "cowfs log" in cli("ui", cwd=project, status=cowfs.Invalid.exit_code).stderr
    code = "import sys; sys.modules['textual'] = None; from cowfs_cli.entry import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "ui"], capture_output=True, text=True)
    assert (done.returncode, "agent-cowfs[ui]" in done.stderr) == (1, True)
