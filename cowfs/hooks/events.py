"""Each harness's protocol, and a tool call in terms that are common to all."""

import os

from cowfs.quick import dumps, loads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_EVENT = 16 << 20
_MAX_MESSAGE = 4000
_MAX_ID = 200
_SHELLS = {"Bash", "Shell", "run_shell_command"}
_EDITORS = {
    *("Write", "Edit", "MultiEdit", "NotebookEdit", "StrReplace", "Delete"),
    *("apply_patch", "write_file", "replace"),
}
_READERS = {
    *("Read", "Grep", "Glob", "LS", "WebFetch", "WebSearch", "TodoWrite", "AskUserQuestion"),
    *("read_file", "read_many_files", "list_directory", "glob", "grep_search", "web_fetch"),
    *("search_file_content", "google_web_search", "write_todos", "update_plan", "view_image"),
}
_LOOKS = (
    *("ls ", "cat ", "grep ", "rg ", "head ", "tail ", "find ", "pwd ", "wc ", "sed -n "),
    *("git status ", "git diff ", "git log ", "git show ", "cowfs "),
)
_PATCHED = "*** Add File: ", "*** Update File: ", "*** Delete File: "
_FOLDERS = "dir_path", "working_directory", "workdir", "cwd"
_UNQUOTED = str.maketrans("", "", "'\"\\")


class Malformed(Exception):
    """The input is no event of this harness."""


class Reply:
    def __init__(self, returncode: int = 0, stdout: str = "", stderr: str = "") -> None:
        self.returncode, self.stdout, self.stderr = returncode, stdout, stderr


class Harness:
    """No reply says "allow", which would skip the harness's own permission prompt."""

    def __init__(self, name: str, title: str, before: str, after: str, failure: str = "") -> None:
        self.name, self.title = name, title
        self.before, self.failure = before, failure
        self.events = tuple(filter(None, (before, after, failure)))

    def proceed(self) -> Reply:
        return Reply(stdout="{}\n" if self.name == "cursor" else "")

    def block(self, reason: str) -> Reply:
        reason = _shown(reason)
        denial = {"permission": "deny", "user_message": reason, "agent_message": reason}
        return Reply(2, f"{dumps(denial)}\n" if self.name == "cursor" else "", f"{reason}\n")

    def warn(self, reason: str) -> Reply:
        """After the call. Elsewhere than in Claude Code, status 2 would hide the tool's result."""
        return Reply(2 if self.name == "claude" else 1, stderr=f"{_shown(reason)}\n")

    def ask(self, question: str) -> Reply:
        decision = {"permissionDecision": "ask", "permissionDecisionReason": _shown(question)}
        reply = {"hookSpecificOutput": {"hookEventName": self.before} | decision}
        return Reply(stdout=f"{dumps(reply)}\n")


HARNESSES = {
    harness.name: harness
    for harness in (
        Harness("claude", "Claude Code", "PreToolUse", "PostToolUse", "PostToolUseFailure"),
        Harness("codex", "Codex", "PreToolUse", "PostToolUse"),
        Harness("gemini", "Gemini CLI", "BeforeTool", "AfterTool"),
        Harness("cursor", "Cursor", "preToolUse", "postToolUse", "postToolUseFailure"),
    )
}


class Call:
    """The start or the end of one use of a tool."""

    def __init__(self, harness: Harness, event: "dict[str, Any]") -> None:
        self.harness, self._event = harness, event
        self.opening = event["hook_event_name"] == harness.before
        self.tool = _id(event, "tool_name")
        if not self.tool:
            raise Malformed("The hook's event has no tool_name.")
        self.id = _id(event, "tool_use_id")
        self.run = _id(event, "conversation_id") or _id(event, "session_id") or None
        self.arguments = event.get("tool_input")
        self._fields = self.arguments if isinstance(self.arguments, dict) else {}
        self._cwd = _text(event, "cwd")
        command = self._fields.get("command")
        if self.tool in _SHELLS and not isinstance(command, str):
            raise Malformed(f"The hook's event for {self.tool} has no tool_input.command.")
        self.command = command if isinstance(command, str) and self.tool not in _EDITORS else ""
        self._plain = f"{self.tool} {self.command.translate(_UNQUOTED)}"

    @property
    def reads_only(self) -> bool:
        return self.tool in _READERS

    @property
    def mutates(self) -> bool:
        """Such a call always gets a checkpoint. Any other gets one if files have changed."""
        return self.tool in _EDITORS or not f"{self.command or 'ls'} ".startswith(_LOOKS)

    @property
    def can_ask(self) -> bool:
        """Other harnesses ignore a hook's question, and some then run the tool."""
        unattended = self._event.get("permission_mode") in ("bypassPermissions", "dontAsk")
        return self.harness.name == "claude" and not unattended

    @property
    def denied(self) -> bool:
        return self._event.get("failure_type") == "permission_denied"

    @property
    def failed(self) -> bool:
        """As far as the harness tells."""
        if self._event["hook_event_name"] == self.harness.failure:
            return True
        result = self._event.get("tool_response") or self._event.get("tool_output")
        if isinstance(result, str) and self.harness.name == "cursor" and self.command:
            try:
                result = loads(result)
            except (ValueError, RecursionError):
                return False
        if not isinstance(result, dict):
            return False
        text = result.get("llmContent") if self.command else None
        _, said, code = (text if isinstance(text, str) else "").rpartition("\nExit Code: ")
        exited = bool(said) and code[:1] in tuple("123456789")
        return bool(result.get("error") or result.get("exitCode") or exited)

    @property
    def paths(self) -> list[str]:
        """Where the call may act, the likeliest first."""
        roots = self._event.get("workspace_roots")
        roots = [r for r in roots if isinstance(r, str)] if isinstance(roots, list) else []
        project = os.environ.get(f"{self.harness.name.upper()}_PROJECT_DIR", "")
        cwd = self._cwd or (roots[0] if roots else ".")
        # A file may be a link into a workspace, or be a link in one that is about to be replaced.
        named = [path for file in self._files() for path in (os.path.dirname(file), file)]
        named += [path for path in map(self._fields.get, _FOLDERS) if isinstance(path, str)]
        paths = [*(os.path.join(cwd, path) for path in named), cwd]
        return [p for p in dict.fromkeys([*paths, *roots, project]) if p and "\0" not in p]

    @property
    def description(self) -> str:
        files = (file.removeprefix(f"{self._cwd}/" * bool(self._cwd)) for file in self._files())
        subject = (self.command or ", ".join(files)).strip()
        text = f"{self.tool}: {subject}" if subject else self.tool
        cut = _valid(text[:_MAX_MESSAGE])[:_MAX_MESSAGE]
        return cut + "…" * (len(text) > _MAX_MESSAGE)

    def shows(self, signs: list[str]) -> bool:
        return all(sign in self._plain for sign in signs)

    def label(self) -> "dict[str, Any]":
        """The fields of the checkpoint that this event takes."""
        if self.opening:
            return {"kind": "before", "message": "earlier edits", "run": self.run}
        meta = {"harness": self.harness.name, "tool": self.tool, "call": self.id}
        taken = self._event.get("duration_ms", self._event.get("duration"))
        if isinstance(taken, int | float) and 0 <= taken < 1e12:
            meta["seconds"] = f"{taken / 1000:.3f}"
        meta["failed"] = "true" * self.failed
        meta = {key: value for key, value in meta.items() if value}
        return {"kind": "step", "message": self.description, "run": self.run, "meta": meta}

    def _files(self) -> list[str]:
        if self.tool == "apply_patch":
            lines = str(self._fields.get("command", "")).splitlines()
            return [line.partition(": ")[2] for line in lines if line.startswith(_PATCHED)]
        named = map(self._fields.get, ("file_path", "notebook_path", "path"))
        return [path for path in named if isinstance(path, str)][:1]


def parse(harness: Harness, data: bytes) -> Call | None:
    """None for an event that is not about a tool."""
    if len(data) > MAX_EVENT:
        raise Malformed(f"The hook's input is larger than {MAX_EVENT >> 20} MiB.")
    try:
        event = loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise Malformed(f"The hook's input is not JSON in UTF-8: {error}.") from None
    if not isinstance(event, dict) or not _text(event, "hook_event_name"):
        raise Malformed("The hook's input is not an object with a hook_event_name.")
    return Call(harness, event) if event["hook_event_name"] in harness.events else None


def _text(event: "dict[str, Any]", name: str) -> str:
    value = event.get(name)
    if value is None:
        return ""
    if not isinstance(value, str) or "\0" in value:
        raise Malformed(f"The {name} of the hook's event is not text.")
    return value


def _id(event: "dict[str, Any]", name: str) -> str:
    """One that is too long to store is replaced by its digest."""
    text = _valid(_text(event, name))
    if len(text.encode()) <= _MAX_ID:
        return text
    from hashlib import sha256

    return f"{text[:30]}-{sha256(text.encode()).hexdigest()}"


def _valid(text: str) -> str:
    """JSON can hold half of a surrogate pair, and the store cannot."""
    return text.encode(errors="backslashreplace").decode()


def _shown(text: str) -> str:
    from cowfs.text import printable

    return f"cowfs: {printable(text)}"
