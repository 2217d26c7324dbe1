"""A workspace of 1,000,000 files against shadow git, and against one of 100,000."""

import os

from benchmarks import checkpoints
from benchmarks.checkpoints import checkpointing, remount_seconds, rolling_back
from benchmarks.harness import Bench, in_turn


def run(bench: Bench) -> None:
    sizes = bench.scaled(1_000_000), bench.scaled(100_000)
    large, git = checkpoints.first_import(bench, sizes[0])
    checkpoints.mount_again(bench, large, git)
    checkpoints.roll_back(bench, "Rollback of 10 files", large, git, sizes[0])
    both = [large, bench.mount(bench.tree(sizes[1]))]
    os.sync()
    peer = "100,000 files"
    bench.record("Remount after a crash", *remount_seconds(bench, *both), peer, 1.5)
    bench.record("Checkpoint", *in_turn(201, *map(checkpointing, both)), peer, 1.5)
    bench.record("Rollback of 10 files", *in_turn(21, *map(rolling_back, both, sizes)), peer, 1.5)
