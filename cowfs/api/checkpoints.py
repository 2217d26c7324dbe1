"""Taking checkpoints."""

from collections.abc import Mapping

from cowfs.api.session import Session
from cowfs.errors import Invalid
from cowfs.history import refs
from cowfs.mount.service import TakeCheckpoint
from cowfs.rows import Checkpoint, Label
from cowfs.text import storable

MAX_MESSAGE = 16 << 10
MAX_FACTS = 64 << 10


class Checkpoints(Session):
    def checkpoint(
        self,
        name: str | None = None,
        message: str = "",
        *,
        meta: Mapping[str, str] | None = None,
        run: str | None = None,
        kind: str = "manual",
        only_if_changed: bool | None = None,
    ) -> Checkpoint:
        """Save everything in the workspace. When this returns, it survives power loss.

        A call with no name, message or metadata returns the current checkpoint if nothing has
        changed; `only_if_changed` overrides that either way.
        """
        if name is not None:
            refs.check_name(name)
        label = Label(
            name=name,
            message=checked_message(message),
            kind=kind,
            run=run and checked_message(run),
            meta=checked_facts(meta),
        )
        if only_if_changed is None:
            only_if_changed = not (name or message or meta)
        return self._take(label, only_if_changed=only_if_changed)

    def _take(self, label: Label, *, only_if_changed: bool = False) -> Checkpoint:
        with self._owner() as owner:
            return owner.ask(TakeCheckpoint(label, only_if_changed), Checkpoint)


def checked_message(message: str) -> str:
    if len(message) > MAX_MESSAGE:
        raise Invalid(f"A message may have at most {MAX_MESSAGE} characters.", hint="Shorten it.")
    return storable(message)


def checked_facts(facts: Mapping[str, str] | None) -> dict[str, str]:
    result = {storable(str(key)): storable(str(value)) for key, value in (facts or {}).items()}
    if sum(len(key) + len(value) for key, value in result.items()) > MAX_FACTS:
        raise Invalid(
            f"A checkpoint's keys and values may have at most {MAX_FACTS} characters together.",
            hint="Keep larger data in a file.",
        )
    return result
