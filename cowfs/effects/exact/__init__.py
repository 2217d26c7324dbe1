"""The exact checker: decides whether a fork, rollback, merge or effect keeps a plan possible.

It follows Zheng et al., arXiv 2608.22928, and does no I/O. All state is one immutable `Record`,
which msgspec encodes as it is. Read it, ask, and store the answer in the same transaction as
the change itself, out of reach of any rollback:

    record = set_plan(parse_plan(data, "plan.toml"), "main").require()
    record = edit(record, Extend("main", parse_plan(more, "more.toml", record))).require()
    record = edit(record, ForkChoice("main", "try-1", group="fix")).require()
    record = call(record, "try-1", "approve:42", request_digest).require()

`Verdict.require` raises a refusal as a cowfs error. For one of kind "reject", `certify(verdict)`
is the proof that `verify` checks. `edit(..., seen=verdict.digest)` is "stale" if anything has
changed since that verdict, and `call(..., epoch=...)` is denied if an edit came in between.
`waived(record, request, record.owner)` is the owner's consent to one removal, for `--force`.

**Checkpoints need not touch the record when they are taken.** It keeps each branch's history by
`Record.version`. Whenever you store a record, note its version beside something that orders
it against checkpoints, such as the time or the log position. Then, just before a restore:

    if id not in record.checkpoints:
        record = checkpoint(record, id, branch_it_was_taken_on, as_of=version_at_that_time)
    verdict = edit(record, RestoreReplace("main", id))

Use `as_of=0` for a checkpoint older than the plan. A checkpoint that an edit itself takes of
the state it replaces belongs to the version before that edit.

**Branches outside the plan** (`covers` is false) are those older than it, and those already
merged, picked or deleted. Their calls are denied and their edits invalid, so ask about an edit
only if every branch that it reads takes part.
"""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING


def load() -> ModuleType:
    """Import the whole checker. Workspaces without a plan never pay for that."""
    return import_module(f"{__name__}._public")


if TYPE_CHECKING:
    from cowfs.effects.exact._public import *  # noqa: F403
else:

    def __getattr__(name):
        # `from cowfs.effects.exact import limits` asks here first.
        if name.startswith("_") or find_spec(f"{__name__}.{name}"):
            raise AttributeError(name)
        return globals().setdefault(name, getattr(load(), name))
