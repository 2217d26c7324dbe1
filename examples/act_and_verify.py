"""Checkpoint, act, verify: keep each action that passes the test, and take back the rest.

Run it as `python act_and_verify.py NEW_FOLDER`.
"""

import sys
from pathlib import Path

import cowfs

TEST = [sys.executable, "-Bc", "from prices import total; assert total([2, 3]) == 5"]

# In a real harness a model proposes these, and is shown the output of each.
ACTIONS = [
    "echo 'def total(prices): return sum(prices)' > prices.py",
    "rm -rf data && echo 'def total(prices): return 0' > prices.py",
    "echo 'Adds up prices.' > README",
]


def main(folder: Path) -> None:
    (folder / "data").mkdir(parents=True)
    (folder / "data/orders.csv").write_text("2,3\n")
    ws = cowfs.Workspace.mount(folder)
    try:
        for action in ACTIONS:
            result = ws.run(["sh", "-c", action], test=TEST, run="example", capture=True)
            print("rolled back" if result.rolled_back else "kept", "|", action)
    finally:
        ws.unmount()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
