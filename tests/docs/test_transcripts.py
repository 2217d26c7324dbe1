"""The README's commands work, and the tutorial and guides show what really happens."""

import json
import re
import shlex

import pytest

from docs.pages import blocks, commands, replay
from support import picture, sh, write

TUTORIAL = "docs/tutorial.md"
MAKE_PROJECT = "\n".join(commands(blocks(TUTORIAL, "console")[0]))

SERVER = """
import signal, sqlite3
db = sqlite3.connect("app.db", isolation_level=None)
db.execute("create table if not exists orders as select 1 union select 2")
print(flush=True); signal.pause()
"""
SERVE = (
    f"echo {shlex.quote(SERVER)} >server.py; mkfifo ~/up; python3 server.py >~/up &\n"
    "read <~/up; rm ~/up"
)


def tool_call(command, really=None):
    """What Claude Code sends its hooks around a shell command."""
    call = {"session_id": "1", "tool_use_id": command, "tool_name": "Bash", "cwd": "FOLDER"}
    before, after = (
        shlex.quote(
            json.dumps(call | {"tool_input": {"command": command}, "hook_event_name": name})
        )
        + ' | sed "s|FOLDER|$PWD|" | cowfs hook claude'
        for name in ("PreToolUse", "PostToolUse")
    )
    return f"echo {before}\n{really or command}\necho {after}\n"


def prompt(text):
    event = {"session_id": "1", "hook_event_name": "UserPromptSubmit", "prompt": text}
    return f"echo {shlex.quote(json.dumps(event))} | cowfs hook claude\n"


GOODBYE = prompt("Make the app say goodbye") + tool_call("echo 'echo bye' >> app.sh")
SESSION = (
    prompt("Tidy up the folder")
    + tool_call("git clean -xfd")
    + GOODBYE
    + tool_call("git push origin main", really="true")
)
BREAKAGE = (
    "cowfs run -- true\n"
    + GOODBYE
    + prompt("Load the settings, and write that down")
    + tool_call("echo 'test -f settings.sh' >> app.sh")
    + tool_call("echo 'Needs settings.sh' > NOTES")
)

# Guides start in the tutorial's project. This is what else their prose says has happened, by the
# number of the transcript that it precedes.
GUIDES = {
    "across-machines": {},
    "claude-code-and-other-harnesses": {1: SESSION},
    "find-the-cause": {0: BREAKAGE},
    "parallel-attempts": {0: "cowfs run -- true"},
    "python": {},
    "running-servers": {0: SERVE, 1: SERVE},
    "sandbox": {0: "echo private >~/notes.txt"},
    "undo-a-command": {},
    "watch": {},
}

VARYING = {
    r"\b[0-9a-f]{7,}\b": "ID",
    r"\b\d+s ago": "AGE",
    r"\b\d+ \((?=python)": "PID (",
    r"\+\d+ +import": "+N import",  # It counts git's sample hooks.
    r"(?<=ID rm -r app.sh) .*": "",  # Where it is cut depends on the home folder's path.
    r"Fetched [\d.]+ \w+": "Fetched SIZE",
    r" +": " ",
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """With the store in its default place, and messages in English."""
    monkeypatch.delenv("COWFS_HOME")
    monkeypatch.delenv("CLAUDE_CONFIG_DIR", raising=False)
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    return tmp_path / "home"


def steady(transcripts):
    text = "\n".join(transcripts)
    for pattern, stand_in in VARYING.items():
        text = re.sub(pattern, stand_in, text)
    return text


def test_the_tutorial(home):
    shown = blocks(TUTORIAL, "console")
    assert steady(replay(shown, home, ":", {})) == steady(shown)


@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide(home, guide):
    page = f"docs/guides/{guide}.md"
    write(home, {code.split()[1]: code for code in blocks(page, "python")})  # `# NAME.py`
    shown = blocks(page, "console")
    assert shown and steady(replay(shown, home, MAKE_PROJECT, GUIDES[guide])) == steady(shown)


def test_the_readme(home):
    sh(f"{MAKE_PROJECT}\nmkdir src; echo 1 >src/untracked", home)
    install, *flows = blocks("README.md", "sh")
    assert install.startswith("pipx install") and len(flows) == 2
    before = picture(home / "project")
    for flow, folder in zip(flows, (home, home / "project"), strict=True):
        assert "Removing .env" in sh(flow, folder).stdout
        assert picture(home / "project") == before
    (program,) = blocks("README.md", "python")
    sh(f"python3 -c {shlex.quote(program)}", home)
    assert "upgrade" in sh("cowfs log VERSION", home / "project").stdout
