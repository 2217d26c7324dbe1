"""Run a function on many forks of one checkpoint, over a Ray cluster. It needs the extra `ray`.

Ray places the attempts, and runs those of a lost node again. Files travel through a replica.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Generic, TypeVar

from cowfs import rows as tables
from cowfs.client.branch import Branch, Ref
from cowfs.edits.forking import saved_for
from cowfs.effects import journal
from cowfs.effects.peers import SHARING
from cowfs.errors import Invalid
from cowfs.history import refs
from cowfs.ray import node
from cowfs.ray.node import Finished, Job
from cowfs.replica import managing
from cowfs.replica.pull import pull
from cowfs.replica.pulled import TRACKED
from cowfs.replica.rows import ReplicaRow
from cowfs.times import parse_span
from cowfs.workspace import Workspace

try:
    import ray
except ModuleNotFoundError as missing:
    raise ImportError("cowfs.ray needs Ray. Install the extra: agent-cowfs[ray].") from missing

__all__ = ["Attempt", "run"]

T = TypeVar("T")
_UNSHARED = (
    "Another node could repeat them. Run `cowfs effect share` in the workspace that starts the "
    "attempts, rather than acknowledging here."
)


@dataclass(frozen=True, kw_only=True)
class Attempt(Generic[T]):
    """What became of one input."""

    input: Any
    branch: str | None = None
    """Its fork, as it is called here. None if the attempt was lost."""
    value: T | None = None
    """What the function returned."""
    error: str | None = None
    """The function's traceback, or why the attempt was lost."""
    node: str | None = None
    """Ray's id of the node that finished it."""

    @property
    def ok(self) -> bool:
        return self.error is None


def run(
    workspace: Workspace,
    function: Callable[[Workspace, Any], T],
    inputs: int | Iterable[Any],
    *,
    from_: Ref | None = None,
    name: str = "try",
    rivals: bool = True,
    replica: str | None = None,
    lazy: bool = False,
    retries: int = 3,
    timeout: str | timedelta | None = None,
    **options: Any,
) -> list[Attempt[T]]:
    """Call `function(fork, input)` for each input, or for each number below `inputs`.

    Each fork has the files as they are now, or as they were at `from_`. All are pulled before the
    call returns, with `lazy` as for `pull`. `rivals` puts them in one group, for `pick`.
    `retries` is how often a lost attempt starts again. `options` go to Ray, as in `num_cpus=4`.
    """
    here, items = workspace._branch, list(range(inputs) if isinstance(inputs, int) else inputs)
    stem = f"{name}-{tables.new_id()[:8]}"
    refs.check_name(f"{stem}-{len(items)}")
    seconds = None if timeout is None else parse_span(timeout).total_seconds()
    if not callable(function):
        raise Invalid(f"{function!r} is not a function.", hint="Pass it uncalled.")
    if not items:
        return []
    job, row = _publish(here, replica, from_, stem if rivals else None)
    task = ray.remote(_attempt).options(max_retries=retries, **options)
    shared, names = ray.put((job, function)), [f"{stem}-{n}" for n in range(len(items))]
    futures: list[Any] = []
    try:
        futures.extend(task.remote(shared, *pair) for pair in zip(names, items, strict=True))
        ready = set(ray.wait(futures, num_returns=len(futures), timeout=seconds)[0])
    finally:
        # Cancelling a task whose result has just come can crash the driver, in Ray 2.61.
        for future in ray.wait(futures, num_returns=len(futures), timeout=0)[1] if futures else ():
            ray.cancel(future, force=True)
    late = f"It had not finished after {timeout}, and was stopped. Is a node free to run it?"
    ends = [_end_of(future, retries) if future in ready else late for future in futures]
    if clones := {end[1].clone for end in ends if not isinstance(end, str)}:
        pull(here.store, here.workspace, row, here.progress, lazy=lazy, clones=clones)
    return [_described(here, *one) for one in zip(items, names, ends, strict=True)]


def _publish(
    here: Branch, replica: str | None, from_: Ref | None, group: str | None
) -> tuple[Job, ReplicaRow]:
    name = managing.named(here, replica).name
    with here.steward() as steward:
        base = saved_for(here, "fork", steward) if from_ is None else here.find(from_)
    managing.Replicas(here).push(name)
    row = managing.named(here, name)
    with here.rows() as rows:
        sharing, hold = rows.get(SHARING, ""), rows.get(journal.HOLD, "")
        collected = frozenset(key for key, _ in rows.items(TRACKED))
    if sharing and sharing.vault != row.link.vault:
        sharing, hold = None, hold or f"Their keys are claimed in a replica other than {name!r}."
    job = Job(
        url=os.fsdecode(row.link.url),
        vault=row.link.vault,
        key=row.link.open(here.store.path).export_key(),
        shelf=row.namespace,
        checkpoint=base.id,
        parent=here.name,
        group=group,
        sharing=sharing,
        hold=hold or (None if sharing else _UNSHARED),
        collected=collected,
    )
    return job, row


def _attempt(shared: tuple[Job, node.Function], name: str, item: Any) -> tuple[str, Finished] | str:
    finished = node.attempt(*shared, name, item)
    where = ray.get_runtime_context().get_node_id()
    return f"On the node {where}: {finished}" if isinstance(finished, str) else (where, finished)


def _end_of(future: Any, retries: int) -> tuple[str, Finished] | str:
    """Where and how it finished, or else why it did not."""
    try:
        end: tuple[str, Finished] | str = ray.get(future)
    except ray.exceptions.RayTaskError as error:
        return f"Ray could not run it, or pass on its value. {error}"
    except ray.exceptions.RayError as error:
        times = "once" if not retries else f"up to {retries + 1} times"
        return (
            f"Its node or worker was lost ({type(error).__name__}), and it was started {times}. "
            "See `ray status`, or raise `retries`."
        )
    return end


def _described(here: Branch, item: Any, name: str, end: tuple[str, Finished] | str) -> Attempt[Any]:
    if isinstance(end, str):
        return Attempt(input=item, error=end)
    where, finished = end
    with here.rows() as rows:  # By its clone, since a lost node may have pushed a namesake.
        pulled = rows.get(TRACKED, f"{finished.clone}/{name}")
    if pulled is None:
        problem = "It finished, but the replica does not show its fork. Try `cowfs pull`."
        return Attempt(input=item, value=finished.value, error=problem, node=where)
    return Attempt(
        input=item, branch=pulled.name, value=finished.value, error=finished.error, node=where
    )
