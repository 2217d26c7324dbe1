import random

from cowfs_store import chunks

NOISE = random.Random(2).randbytes(3_000_000)


def pieces(content, step):
    blocks = (content[at : at + step] for at in range(0, len(content), step))
    found = [piece for part in chunks.cut(blocks) for piece in part]
    assert all(digest == chunks.address(data) for digest, data in found)
    return [bytes(data) for _, data in found]


def test_cuts_depend_on_content_and_not_on_how_it_arrives():
    whole = pieces(NOISE, len(NOISE))
    assert b"".join(whole) == NOISE
    assert pieces(NOISE, 4096) == pieces(NOISE, 1 << 20) == whole
    assert len(set(pieces(b"inserted" + NOISE, 4096)) - set(whole)) == 1
