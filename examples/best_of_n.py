"""Try several fixes at once, each on a fork, and pick the smallest that passes.

Run it as `python best_of_n.py NEW_FOLDER`. It needs bubblewrap.
"""

import asyncio
import sys
from pathlib import Path

from cowfs import aio

TEST = [sys.executable, "-Bc", "from stats import mean; assert mean([1, 2]) == 1.5"]

# In a real harness each attempt is an agent's whole session.
FIXES = [
    "def mean(xs): return max(xs)",
    "def mean(xs): return sum(xs) / len(xs)",
    "def mean(xs): return sum(float(x) for x in xs) / len(xs)",
]


async def attempt(ws: aio.Workspace, number: int, fix: str) -> tuple[int, aio.Workspace] | None:
    fork = await ws.fork(f"try-{number}", group="fix-mean", exist_ok=True)
    result = await fork.run(["sh", "-c", 'echo "$0" > stats.py', fix], test=TEST, capture=True)
    print(fork.branch, "passed" if result.ok else "failed")
    return (len(await fork.cat(result.after, "stats.py")), fork) if result.ok else None


async def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    (folder / "stats.py").write_text("def mean(xs): return sum(xs) // len(xs)\n")
    ws = await aio.Workspace.init(folder)
    results = await asyncio.gather(*(attempt(ws, *numbered) for numbered in enumerate(FIXES)))
    _, best = min(filter(None, results), key=lambda scored: scored[0])
    await ws.pick(best)  # This also closes its rivals.
    print("picked", best.branch)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
