"""`Workspace` for asyncio: the same calls, awaited.

    ws = await cowfs.aio.Workspace.mount("project")
    async with ws.step("edit config"):
        ...

Cancellation never leaves work going on behind your back. A call that has begun runs to its end,
and only then is `CancelledError` raised; `run` stops its command first.
"""

import asyncio
import contextvars
import functools
import inspect
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import cowfs
from cowfs.api.places import PathLike
from cowfs.api.running import open_steps
from cowfs.api.session import Ref
from cowfs.api.stopping import Stopper, stopper

__all__ = ["Config", "Effects", "Leases", "Plans", "Replicas", "Workspace", "call"]

P = ParamSpec("P")
R = TypeVar("R")
Later = Coroutine[Any, Any, R]
_Sync = cowfs.Workspace

GRACE = 5.0
"""Seconds between SIGTERM and SIGKILL, for the command of a cancelled `run`."""


async def call(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Await any blocking call, such as `cowfs.gc`, with the same safety."""
    return await _in_thread(lambda: function(*args, **kwargs))


async def _in_thread(work: Callable[[], R], on_cancel: Callable[[], object] | None = None) -> R:
    # A thread each: in a pool, long commands and waiting effects would starve the rest.
    result: Future[R] = Future()

    def target() -> None:
        try:
            result.set_result(work())
        except StopIteration as error:  # A future refuses it, and would never be done.
            result.set_exception(RuntimeError(f"The call raised {error!r}."))
        except BaseException as error:
            result.set_exception(error)

    done = asyncio.wrap_future(result)
    threading.Thread(target=contextvars.copy_context().run, args=[target], name="cowfs").start()
    try:
        await asyncio.wait([done])
    except asyncio.CancelledError as cancelled:
        if on_cancel:
            on_cancel()
        while not done.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([done])
        if not done.cancelled() and (error := done.exception()):
            cancelled.add_note(f"The cowfs call that was under way failed: {error!r}")
        raise
    return done.result()


class _Facade(Generic[R]):
    def __init__(self, sync: R) -> None:
        self.sync = sync
        """The blocking object behind this one."""

    def __repr__(self) -> str:
        return f"<async {self.sync!r}>"


def _plain(value: Any) -> Any:
    return value.sync if isinstance(value, _Facade) else value


def _awaited(method: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], Later[R]]:
    @functools.wraps(method)
    async def awaited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        named = {name: _plain(value) for name, value in kwargs.items()}
        result = await call(getattr(self.sync, method.__name__), *map(_plain, args), **named)
        return Workspace(result) if isinstance(result, _Sync) else result

    return awaited


def _branching(
    method: Callable[Concatenate[Any, P], Any],
) -> Callable[Concatenate[Any, P], Later["Workspace"]]:
    return _awaited(method)


def _of_branch(
    method: Callable[Concatenate[Any, Any, P], R],
) -> Callable[Concatenate[Any, "str | Workspace", P], Later[R]]:
    return _awaited(method)


def _opening(function: Callable[P, _Sync]) -> Callable[P, Later["Workspace"]]:
    @functools.wraps(function)
    async def opening(*args: P.args, **kwargs: P.kwargs) -> "Workspace":
        return Workspace(await call(function, *args, **kwargs))

    return opening


def _stoppable(method: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], Later[R]]:
    @functools.wraps(method)
    async def run(self: Any, /, *args: Any, **kwargs: Any) -> R:
        mine, timers = Stopper(), []

        def work() -> R:
            stopper.set(mine)
            kwargs["raise_signals"] = False
            return method(self.sync, *args, **kwargs)

        def stop() -> None:
            mine.stop(signal.SIGTERM)
            timers.append(asyncio.get_running_loop().call_later(GRACE, mine.stop, signal.SIGKILL))

        try:
            return await _in_thread(work, stop)
        finally:
            for timer in timers:
                timer.cancel()

    return run


def _acting(method: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], Later[R]]:
    """For calls that take functions, which may be coroutine functions here.

    An action that has begun is not cancelled, so its outcome is known. Others never begin.
    """

    @functools.wraps(method)
    async def acting(self: Any, /, *args: Any, **kwargs: Any) -> R:
        loop, cancelled = asyncio.get_running_loop(), threading.Event()

        def blocking(function: Callable[..., object], is_action: bool) -> Callable[..., object]:
            @functools.wraps(function)
            def wait_for(*given: object) -> object:
                if is_action and cancelled.is_set():
                    raise cowfs.NotSent("The call was cancelled before its action began.")
                if inspect.isawaitable(reply := function(*given)):
                    return asyncio.run_coroutine_threadsafe(_result_of(reply), loop).result()
                return reply

            return wait_for

        bound = inspect.signature(method).bind(self.sync, *args, **kwargs)
        for name in "action", "check":
            if callable(function := bound.arguments.get(name)):
                bound.arguments[name] = blocking(function, name == "action")
        return await _in_thread(lambda: method(*bound.args, **bound.kwargs), cancelled.set)

    return acting


async def _result_of(awaitable: Awaitable[R]) -> R:
    return await awaitable


class Effects(_Facade[cowfs.Effects]):
    once = _acting(cowfs.Effects.once)
    check = _awaited(cowfs.Effects.check)
    compensate = _acting(cowfs.Effects.compensate)
    abandon = _awaited(cowfs.Effects.abandon)
    acknowledge = _awaited(cowfs.Effects.acknowledge)
    carry = _awaited(cowfs.Effects.carry)
    confirm = _awaited(cowfs.Effects.confirm)
    entries = _awaited(cowfs.Effects.entries)
    erase = _awaited(cowfs.Effects.erase)
    executed = _awaited(cowfs.Effects.executed)
    fail = _awaited(cowfs.Effects.fail)
    get = _awaited(cowfs.Effects.get)
    list = _awaited(cowfs.Effects.list)
    prepare = _awaited(cowfs.Effects.prepare)
    propose = _awaited(cowfs.Effects.propose)
    repeats = _awaited(cowfs.Effects.repeats)
    reply = _awaited(cowfs.Effects.reply)
    request = _awaited(cowfs.Effects.request)
    run = _awaited(cowfs.Effects.run)
    show = _awaited(cowfs.Effects.show)
    waive = _awaited(cowfs.Effects.waive)

    async def epoch(self) -> int:
        return await call(lambda: self.sync.epoch)

    async def held(self) -> str | None:
        return await call(lambda: self.sync.held)


class Leases(_Facade[cowfs.Leases]):
    acquire = _awaited(cowfs.Leases.acquire)
    list = _awaited(cowfs.Leases.list)
    release = _awaited(cowfs.Leases.release)
    renew = _awaited(cowfs.Leases.renew)
    show = _awaited(cowfs.Leases.show)


class Plans(_Facade[cowfs.Plans]):
    clear = _awaited(cowfs.Plans.clear)
    extend = _awaited(cowfs.Plans.extend)
    set = _awaited(cowfs.Plans.set)
    show = _awaited(cowfs.Plans.show)

    @staticmethod
    async def check_proof(path: PathLike) -> cowfs.Verified:
        return await call(cowfs.Plans.check_proof, path)


class Replicas(_Facade[cowfs.Replicas]):
    add = _awaited(cowfs.Replicas.add)
    drill = _awaited(cowfs.Replicas.drill)
    fetch = _awaited(cowfs.Replicas.fetch)
    names = _awaited(cowfs.Replicas.names)
    prune = _awaited(cowfs.Replicas.prune)
    push = _awaited(cowfs.Replicas.push)
    remove = _awaited(cowfs.Replicas.remove)
    status = _awaited(cowfs.Replicas.status)


class Config(_Facade[cowfs.Config]):
    all = _awaited(cowfs.Config.all)
    get = _awaited(cowfs.Config.get)
    set = _awaited(cowfs.Config.set)

    @property
    def file(self) -> Path:
        return self.sync.file


class Workspace(_Facade[_Sync]):
    """Get one from `mount` or `open`, or wrap a `cowfs.Workspace`."""

    clone = staticmethod(_opening(_Sync.clone))
    init = staticmethod(_opening(_Sync.init))
    mount = staticmethod(_opening(_Sync.mount))
    open = staticmethod(_opening(_Sync.open))

    fork = _branching(_Sync.fork)
    mount_at = _branching(_Sync.mount_at)
    mount_branch = _branching(_Sync.mount_branch)
    on = _branching(_Sync.on)

    delete_branch = _of_branch(_Sync.delete_branch)
    merge = _of_branch(_Sync.merge)
    pick = _of_branch(_Sync.pick)
    rivals = _of_branch(_Sync.rivals)

    run = _stoppable(_Sync.run)

    annotate = _awaited(_Sync.annotate)
    baseline = _awaited(_Sync.baseline)
    branch_names = _awaited(_Sync.branch_names)
    branches = _awaited(_Sync.branches)
    cat = _awaited(_Sync.cat)
    checkpoint = _awaited(_Sync.checkpoint)
    classify = _awaited(_Sync.classify)
    counts = _awaited(_Sync.counts)
    diff = _awaited(_Sync.diff)
    export = _awaited(_Sync.export)
    fsck = _awaited(_Sync.fsck)
    gc = _awaited(_Sync.gc)
    history = _awaited(_Sync.history)
    import_ = _awaited(_Sync.import_)
    log = _awaited(_Sync.log)
    mount_at_login = _awaited(_Sync.mount_at_login)
    pin = _awaited(_Sync.pin)
    purge = _awaited(_Sync.purge)
    read_report = _awaited(_Sync.read_report)
    report = _awaited(_Sync.report)
    reports = _awaited(_Sync.reports)
    resolve = _awaited(_Sync.resolve)
    restore = _awaited(_Sync.restore)
    revert = _awaited(_Sync.revert)
    rollback = _awaited(_Sync.rollback)
    show = _awaited(_Sync.show)
    state = _awaited(_Sync.state)
    status = _awaited(_Sync.status)
    unmount = _awaited(_Sync.unmount)
    unpin = _awaited(_Sync.unpin)

    @asynccontextmanager
    async def step(
        self,
        label: str,
        *,
        run: str | None = None,
        owner: str | None = None,
        rule: str | None = None,
    ) -> AsyncIterator[cowfs.Step]:
        """Checkpoint around a block. An exception, or a cancellation, rolls its changes back."""
        manager, outer = self.sync.step(label, run=run, owner=owner, rule=rule), open_steps.get()
        entered = []

        def enter() -> None:
            entered.append((manager.__enter__(), open_steps.get()))

        try:
            await call(enter)
            step, inner = entered[0]
            open_steps.set(inner)  # The thread's context was a copy.
            yield step
        except BaseException as error:
            if entered:
                await call(manager.__exit__, type(error), error, error.__traceback__)
            raise
        else:
            await call(manager.__exit__, None, None, None)
        finally:
            open_steps.set(outer)

    async def stream(self, ref: Ref, path: PathLike) -> AsyncIterator[bytes]:
        pieces = self.sync.stream(ref, path)
        while (piece := await call(lambda: next(pieces, None))) is not None:
            yield piece

    async def head(self) -> str:
        return await call(lambda: self.sync.head)

    async def mounted(self) -> bool:
        return await call(lambda: self.sync.mounted)

    async def pid(self) -> int | None:
        return await call(lambda: self.sync.pid)

    @property
    def id(self) -> str:
        return self.sync.id

    @property
    def branch(self) -> str:
        return self.sync.branch

    @property
    def path(self) -> Path:
        return self.sync.path

    @property
    def store(self) -> Path:
        return self.sync.store

    @property
    def effects(self) -> Effects:
        return Effects(self.sync.effects)

    @property
    def leases(self) -> Leases:
        return Leases(self.sync.leases)

    @property
    def plan(self) -> Plans:
        return Plans(self.sync.plan)

    @property
    def replicas(self) -> Replicas:
        return Replicas(self.sync.replicas)

    @property
    def config(self) -> Config:
        return Config(self.sync.config)
