"""Fork, diff and merge: none may grow with the size of the workspace."""

import shutil
from collections.abc import Callable
from itertools import count
from pathlib import Path

import cowfs
from benchmarks.harness import Bench, disk_usage, file_name, in_turn, sh

CHANGED = 10
IDLE_FORKS = 32
_numbers = count()


def run(bench: Bench) -> None:
    sizes = bench.scaled(1_000), bench.scaled(100_000)
    folders = [bench.tree(files) for files in sizes]
    repository = bench.folder("git")
    git = f"git --git-dir={repository} -c user.name=b -c user.email=b@example.invalid -c gc.auto=0"
    # Packed, as a clone is, which is also git's quickest layout to check out from.
    adding = f"{git} --work-tree=. -c core.bigFileThreshold=1"
    sh(f"git init -q --bare {repository}; {adding} add .; {adding} commit -qm all", folders[1])
    workspaces = [bench.mount(folder) for folder in folders]
    idle_forks(bench, workspaces[1])
    for workspace, files in zip(workspaces, sizes, strict=True):
        bare_forks(bench, workspace, files)
    mounted_forks(bench, workspaces[1], sizes[1], git)
    diff_and_merge(bench, workspaces, sizes)


def fresh() -> str:
    return f"fork-{next(_numbers)}"


def idle_forks(bench: Bench, workspace: cowfs.Workspace) -> None:
    before = disk_usage(workspace.store)
    for _ in range(IDLE_FORKS):
        workspace.fork(fresh())
    added = disk_usage(workspace.store) - before
    bench.record(f"store growth, {IDLE_FORKS} idle forks", added, 1 << 20, "1 MiB", 1, "B")


def bare_forks(bench: Bench, workspace: cowfs.Workspace, files: int) -> None:
    def edit() -> None:
        (workspace.path / file_name(0)).write_text(fresh())

    def settle() -> None:
        workspace.resolve(workspace.checkpoint())

    clean, edited, checkpoint = in_turn(
        41,
        (settle, lambda: workspace.fork(fresh())),
        (edit, lambda: workspace.fork(fresh())),
        (edit, workspace.checkpoint),
    )
    bench.record(f"fork, {files:,} files, all sealed", clean, checkpoint, "checkpoint", 2)
    bench.record(f"fork, {files:,} files, just edited", edited, checkpoint, "checkpoint", 2)


def mounted_forks(bench: Bench, workspace: cowfs.Workspace, files: int, git: str) -> None:
    forks: list[cowfs.Workspace] = []
    worktree = bench.folder("worktree")

    def clear() -> None:
        shutil.rmtree(worktree, ignore_errors=True)
        sh(f"{git} worktree prune; sync", bench.scratch)

    def fork() -> None:
        forks.append(workspace.fork(fresh(), bench.folder("fork")))
        (forks[-1].path / file_name(files - 1)).read_bytes()

    ours, peer = in_turn(
        3,
        (clear, fork),
        (None, lambda: sh(f"{git} worktree add -q --detach {worktree}", bench.scratch)),
    )
    clear()
    for made in forks:
        made.unmount()
    bench.record(f"mounted fork, {files:,} files", ours, peer, "git worktree add", 1 / 20)


def diff_and_merge(bench: Bench, workspaces: list[cowfs.Workspace], sizes: tuple[int, int]) -> None:
    diffs, merges = [], []
    for workspace, files in zip(workspaces, sizes, strict=True):
        fork = workspace.fork(fresh(), bench.folder("fork"))
        bench.cleanup.callback(fork.unmount)
        diffs.append((_editor(fork, files), _differ(fork)))
        merges.append((_editor(fork, files, parent=workspace.path), _merger(workspace, fork)))
    for name, contenders in ("diff", diffs), ("merge", merges):
        small, large = in_turn(21, *contenders)
        title = f"{name} of {CHANGED} files in {sizes[1]:,}"
        bench.record(title, large, small, f"in {sizes[0]:,}", 1.5)


def _editor(fork: cowfs.Workspace, files: int, parent: Path | None = None) -> Callable[[], None]:
    """Edits files that are spread over the whole tree, and one more in the parent."""

    def edit() -> None:
        fork.resolve(fork.checkpoint())
        for index in range(CHANGED):
            with (fork.path / file_name(index * files // CHANGED)).open("a") as file:
                file.write(fresh() + "\n")
        if parent:
            (parent / "moved-on").write_text(fresh())

    return edit


def _differ(fork: cowfs.Workspace) -> Callable[[], None]:
    def diff() -> None:
        assert len(fork.diff()) == CHANGED

    return diff


def _merger(workspace: cowfs.Workspace, fork: cowfs.Workspace) -> Callable[[], None]:
    def merge() -> None:
        assert len(workspace.merge(fork).changes) == CHANGED

    return merge
