"""A seal spreads no damage."""

import random

from support import write


def test_a_chunk_that_is_unreadable_during_a_seal_can_still_be_healed(ws, store_path):
    content = random.Random(1).randbytes(5000)
    write(ws.path, {"notes": content})
    ws.resolve(ws.checkpoint())
    pack = next(pack for pack in (store_path / "packs").iterdir() if content in pack.read_bytes())
    at = pack.read_bytes().index(content)
    with pack.open("r+b", buffering=0) as file, (ws.path / "notes").open("ab", 0) as notes:
        file.seek(at)
        file.write(bytes(8))
        notes.write(b"more")
        after = ws.resolve(ws.checkpoint())
        file.seek(at)
        file.write(content[:8])
    assert ws.cat(after, "notes") == content + b"more"
