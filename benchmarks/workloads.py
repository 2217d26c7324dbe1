"""Everyday work on cowfs, the plain disk, fuse-overlayfs and the portable driver, in turn.

The tree is this Python's standard library. `--scale 10` unpacks ten copies. BENCH_ONLY, a
regular expression, picks workloads by name; BENCH_ROUNDS and BENCH_PEERS=few shorten a run.
"""

import os
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.harness import Bench, in_turn, sh, timed
from benchmarks.peers import GIT, Cowfs, Overlay, Plain

OVERLAY, PLAIN = "fuse-overlayfs", Plain.name
_FIO = "fio --name=f --filename=random --size=64m --io_size=32m --bs=4k --end_fsync=1 --minimal"
_SQLITE = """(echo 'pragma journal_mode=wal; create table t (x);'
    seq 1000 | sed 's/.*/insert into t values (randomblob(200));/') | sqlite3 db"""
_GREP, _IN_A_FORK = "grep -r 'no such text' tree || true", "Cold grep in a new fork"
_MAKEFILE = "all: $(patsubst %.c,%.o,$(wildcard *.c))\n\tar rcs all.a $^\n"


@dataclass
class Workload:
    name: str
    script: str
    target: tuple[str, float] | None = None
    prepare: Callable[[Plain], None] | None = None


def _remounted(filesystem: Plain) -> None:
    filesystem.remount()
    _warm_beneath(filesystem)


def _warm_beneath(filesystem: Plain) -> None:
    sh("find . -type f -exec cat {} + > /dev/null", filesystem.backing)


def workloads(inputs: Path, copies: int) -> list[Workload]:
    untar = (
        f"for n in $(seq {copies}); do mkdir -p tree/$n; tar xf {inputs}/tree.tar -C tree/$n; done"
    )
    pip = f"pip install -q --no-index --no-cache-dir --target site {inputs}/wheels/*.whl"
    npm = f"npm install --silent --offline --prefix js --cache {inputs}/npm {inputs}/js/*.tgz"
    return [
        Workload("Untar", untar, (OVERLAY, 0.7), lambda _: sh("cat tree.tar > /dev/null", inputs)),
        Workload("Cold grep", _GREP, (OVERLAY, 0.8), _remounted),
        Workload("Warm grep", _GREP, (PLAIN, 1.2), lambda filesystem: sh(_GREP, filesystem.path)),
        Workload(
            "git add and commit",
            f"cd tree; git init -q; git add -A . ':!*.pyc'; {GIT} commit -qm all",
            (OVERLAY, 0.7),
        ),
        Workload(
            "git clone and checkout", "git clone -q --no-hardlinks tree clone", (OVERLAY, 0.85)
        ),
        Workload("rm -r", "rm -r tree clone", (OVERLAY, 0.7)),
        Workload("pip install", pip, (OVERLAY, 0.7)),
        Workload("npm install", npm, (OVERLAY, 0.7)),
        Workload("C build", f"cp -r {inputs}/c c; make -s -j2 -C c"),
        Workload("4 KiB random writes", f"{_FIO} --rw=randwrite"),
        Workload("4 KiB random reads", f"{_FIO} --rw=randread"),
        Workload("SQLite commits", _SQLITE),
    ]


def fetch_wheels(folder: Path) -> None:
    sh(f"{sys.executable} -m pip download -q -d wheels pytest rich jinja2 requests", folder)


def _inputs(bench: Bench, wanted: str) -> Path:
    folder = bench.folder("inputs")
    (folder / "c").mkdir(parents=True)
    sh(f"tar cf tree.tar -C {Path(os.__file__).parent} --exclude site-packages .", folder)
    (folder / "c/Makefile").write_text(_MAKEFILE)
    for index in range(60):
        source = f'#include <stdio.h>\nint f{index}(void) {{ return puts("{index}"); }}\n'
        (folder / f"c/f{index}.c").write_text(source)
    if re.search(wanted, "pip install"):
        fetch_wheels(folder)
    if re.search(wanted, "npm install"):
        sh("mkdir js; cd js; npm pack --silent --cache ../npm lodash@4 rxjs@7 tslib@2", folder)
    return folder


def run(bench: Bench) -> None:
    wanted = os.environ.get("BENCH_ONLY", "")
    known = workloads(_inputs(bench, wanted), max(round(bench.scale), 1))
    chosen = [workload for workload in known if re.search(wanted, workload.name)]
    ours, plain, overlay = Cowfs(bench), Plain(bench), Overlay(bench)
    filesystems = [ours, plain, overlay]
    if os.environ.get("BENCH_PEERS") != "few":
        filesystems += [Overlay(bench, f"{OVERLAY}, long timeouts", ",timeout=86400")]
        filesystems += [Cowfs(bench, "fusepy")]
    seen: dict[tuple[str, str], list[float]] = defaultdict(list)
    for turn in range(int(os.environ.get("BENCH_ROUNDS", 3))):
        # The portable driver is slow enough for one round to tell.
        present = filesystems[:4] if turn else filesystems
        for filesystem in present:
            sh("rm -rf -- *", filesystem.path)
            filesystem.settle()
        for workload in chosen:
            for filesystem in present:
                for measure, value in _measure(workload, filesystem, filesystem is ours).items():
                    seen[workload.name, measure].append(value)
    for workload in chosen:
        median = {
            key: statistics.median(v) for (name, key), v in seen.items() if name == workload.name
        }
        peer, target = workload.target or ("", None)
        for other in filesystems[1:]:
            at_most = target if other.name == peer else None
            bench.record(workload.name, median[ours.name], median[other.name], other.name, at_most)
        for measure in "sealing left", "sealer CPU":
            bench.record(
                f"{workload.name}: {measure}", median[measure], median[ours.name], "workload"
            )
        bench.record(f"{workload.name}: requests", median["requests"], 1, "", unit="requests")
    if re.search(wanted, _IN_A_FORK):
        _grep_in_forks(bench, known[0], ours, overlay)


def _grep_in_forks(bench: Bench, untar: Workload, ours: Cowfs, overlay: Overlay) -> None:
    for filesystem in ours, overlay:
        sh(f"rm -rf -- *; {untar.script}", filesystem.path)
    forks: list[Path] = []

    def fork() -> None:
        forks.append(bench.folder("fork"))
        ours.workspace.fork(forks[-1].name, forks[-1])
        _warm_beneath(ours)
        os.sync()

    times = in_turn(
        3,
        (fork, lambda: sh(_GREP, forks[-1])),
        (partial(_remounted, overlay), partial(sh, _GREP, overlay.path)),
    )
    bench.record(_IN_A_FORK, *times, OVERLAY, 0.8)


def _measure(workload: Workload, filesystem: Plain, in_detail: bool) -> dict[str, float]:
    if workload.prepare:
        workload.prepare(filesystem)
    os.sync()
    if in_detail:
        requests, cpu = filesystem.requests(), filesystem.sealer_seconds()
    result = {filesystem.name: timed(lambda: sh(workload.script, filesystem.path))}
    left = timed(filesystem.settle)
    if in_detail:
        result["sealing left"], result["sealer CPU"] = left, filesystem.sealer_seconds() - cpu
        result["requests"] = filesystem.requests() - requests
    return result
