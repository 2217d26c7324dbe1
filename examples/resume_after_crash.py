"""Resume a job that was killed in the middle of a payment, without paying twice.

Run `python resume_after_crash.py FOLDER LEDGER --crash`, then the same without `--crash`.
The file LEDGER, outside FOLDER, stands for the payment provider.
"""

import json
import os
import signal
import sys
from pathlib import Path

import cowfs

KEY = "pay:order-42"  # It names the action, so every attempt arrives at the same key.


def main(folder: Path, ledger: Path, crash: bool) -> None:
    def charge(order: dict[str, int]) -> str:
        with ledger.open("a") as file:
            print(KEY, order["cents"], file=file)
        if crash:  # The worst moment: the money is gone, and nobody has been told.
            os.kill(os.getpid(), signal.SIGKILL)
        return "charge-1"

    def find_charge() -> str | None:
        return "charge-1" if ledger.exists() and KEY in ledger.read_text() else None

    def write_invoice() -> None:
        (folder / "invoice.txt").write_text("Order 42: 19.99\n")

    def pay() -> None:
        with (folder / "invoice.txt").open("a") as file:
            print("Sent for payment", file=file)
        receipt = ws.effects.once(KEY, charge, request={"cents": 1999})
        (folder / "receipt.txt").write_text(f"{receipt}\n")

    folder.mkdir(parents=True, exist_ok=True)
    ws = cowfs.Workspace.mount(folder)

    # A rollback is refused while a payment's outcome is unknown, so ask the provider first.
    if (payment := ws.effects.get(KEY)) and payment.in_flight:
        if receipt := find_charge():
            ws.effects.confirm(KEY, receipt)
        else:
            ws.effects.fail(KEY)
    resume = ws.status().resume
    finished = json.loads(resume.state) if resume.state else []
    ws.rollback(resume.checkpoint)  # Drops what the interrupted step had half done.

    for step in write_invoice, pay:
        if step.__name__ not in finished:
            step()
            finished.append(step.__name__)
            ws.checkpoint(message=step.__name__, state=json.dumps(finished).encode())
            print("finished", step.__name__, flush=True)
    ws.unmount()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]), "--crash" in sys.argv)
