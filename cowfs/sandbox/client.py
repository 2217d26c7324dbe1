"""The workspace as seen from inside a sandbox."""

import base64
import json
import os
import pickle
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast

from cowfs.api.places import PathLike
from cowfs.errors import Error, Refused
from cowfs.evidence import state as states
from cowfs.mount import channel
from cowfs.rows import Checkpoint

if TYPE_CHECKING:
    import cowfs

SOCKET_VARIABLE = "COWFS_SOCKET"
Ref = str | Checkpoint


def refusal(what: str) -> Refused:
    return Refused(
        f"{what} is not allowed in the sandbox.",
        hint="Ask the user to do it outside. Here you have checkpoint, log, diff, show, cat, "
        "status, restore, rollback, fork and effect list.",
    )


@dataclass(frozen=True)
class Fork:
    """A new branch. It cannot be entered from the sandbox that made it."""

    branch: str
    head: str
    mounted: bool = False


class Client:
    """Has those methods of `Workspace` that an agent may call. They mean the same."""

    def __init__(self, path: PathLike | None = None) -> None:
        """`path` is the limited socket, by default `$COWFS_SOCKET`."""
        if not (path := path or os.environ.get(SOCKET_VARIABLE)):
            raise Error("This is not a sandbox.", hint="Use `cowfs.Workspace.open`.")
        self._socket = Path(path)
        self.effects = _Effects(self)

    @cached_property
    def path(self) -> Path:
        return cast(Path, self._call("identity")[0])

    @property
    def branch(self) -> str:
        return cast(str, self._call("identity")[1])

    @property
    def head(self) -> str:
        return cast(str, self._call("identity")[2])

    def checkpoint(
        self,
        name: str | None = None,
        message: str = "",
        *,
        meta: Mapping[str, str] | None = None,
        external: Mapping[str, str] | None = None,
        state: states.State | None = None,
        run: str | None = None,
        owner: str | None = None,
    ) -> Checkpoint:
        # Read on this side, where a path reaches only what the agent can read anyway.
        content = None if state is None else base64.b64encode(states.read(state)).decode()
        facts = {"meta": dict(meta or {}), "external": dict(external or {})}
        taken = self._call(
            "checkpoint", name=name, message=message, state=content, run=run, owner=owner, **facts
        )
        return cast(Checkpoint, taken)

    def resolve(self, ref: Ref = "@") -> Checkpoint:
        return cast(Checkpoint, self._call("resolve", ref=ref))

    def counts(self, checkpoint: Checkpoint) -> "cowfs.Counts":
        return cast("cowfs.Counts", self._call("counts", ref=checkpoint))

    def history(
        self,
        path: PathLike | None = None,
        *,
        grep: str | None = None,
        deleted: bool = False,
        since: str | None = None,
        branch: str | None = None,
        limit: int | None = None,
    ) -> "cowfs.History":
        found = self._call(
            "history",
            path=path,
            grep=grep,
            deleted=deleted,
            since=since,
            branch=branch,
            limit=limit,
        )
        return cast("cowfs.History", found)

    def log(self, path: PathLike | None = None, **filters: Any) -> list[Checkpoint]:
        return [entry.checkpoint for entry in self.history(path, **filters).entries]

    def diff(
        self,
        old: Ref = "@",
        new: Ref | None = None,
        *,
        paths: Sequence[PathLike] = (),
        patch: bool = False,
        secrets: bool = False,
    ) -> list["cowfs.Change"]:
        _forbid(secrets=secrets)
        found = self._call("diff", old=old, new=new, paths=[*paths], patch=patch)
        return cast(list["cowfs.Change"], found)

    def show(self, ref: Ref = "@", *, patch: bool = False, secrets: bool = False) -> "cowfs.Shown":
        _forbid(secrets=secrets)
        return cast("cowfs.Shown", self._call("show", ref=ref, patch=patch))

    def state(self, ref: Ref = "@") -> bytes:
        return cast(bytes, self._call("state", ref=ref))

    def cat(self, ref: Ref, path: PathLike) -> bytes:
        return cast(bytes, self._call("cat", ref=ref, path=path))

    def stream(self, ref: Ref, path: PathLike) -> Iterator[bytes]:
        yield self.cat(ref, path)

    def status(self) -> "cowfs.Status":
        return cast("cowfs.Status", self._call("status"))

    def restore(self, ref: Ref, *paths: PathLike, dry_run: bool = False) -> "cowfs.Outcome":
        return _outcome(*self._call("restore", ref=ref, paths=paths, dry_run=dry_run))

    def rollback(
        self, ref: Ref = "@", *, force: bool = False, rule: str | None = None, dry_run: bool = False
    ) -> "cowfs.Outcome":
        _forbid(force=force)
        return _outcome(*self._call("rollback", ref=ref, rule=rule, dry_run=dry_run))

    def fork(
        self,
        name: str,
        path: PathLike | None = None,
        *,
        from_: Ref | None = None,
        group: str | None = None,
        exist_ok: bool = False,
        force: bool = False,
        rule: str | None = None,
    ) -> Fork:
        _forbid(force=force)
        if path is not None:
            raise refusal("Mounting a fork")
        head = self._call("fork", name=name, ref=from_, group=group, exist_ok=exist_ok, rule=rule)
        return Fork(name, head)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(name) if name.startswith("_") else refusal(f"`{name}`")

    def _call(self, method: str, **arguments: object) -> Any:
        request = {"type": "Call", "method": method, "arguments": arguments}
        line = json.dumps(request, default=_as_text).encode() + b"\n"
        with suppress(channel.Gone, OSError):
            if found := channel.connect(self._socket):
                with found.socket:
                    with suppress(ConnectionError):  # The answer says why it stopped reading.
                        found.socket.sendall(line, socket.MSG_NOSIGNAL)
                    return pickle.loads(found.reply(bytes))
        raise Error(
            f"Nothing answers at {self._socket}, which {SOCKET_VARIABLE} names.",
            hint="It is served only to the command and the test of `cowfs run --sandbox`.",
        )


class _Effects:
    """The journal, to read."""

    def __init__(self, client: Client) -> None:
        self._client = client

    @property
    def held(self) -> str | None:
        return cast(str | None, self._client._call("held"))

    def list(self, *, only_open: bool = False) -> "list[cowfs.Effect]":
        return cast("list[cowfs.Effect]", self._client._call("effects", only_open=only_open))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(name) if name.startswith("_") else refusal(f"`effect {name}`")


def _forbid(**options: bool) -> None:
    for name, given in options.items():
        if given:
            raise refusal(f"--{name}")


def _as_text(value: Checkpoint | PathLike) -> str:
    return value.id if isinstance(value, Checkpoint) else os.fspath(value)


def _outcome(
    outcome: "cowfs.Outcome", changes: list["cowfs.Change"], state: bytes | None
) -> "cowfs.Outcome":
    outcome.__dict__.update(changes=changes, state=state)
    return outcome
