import random

import pytest

from cowfs_store import chunks

NOISE = random.Random(2).randbytes(6_000_000)
TEXT = NOISE[:1_500_000].hex().encode()


def pieces(content, offset=0, step=1 << 20):
    blocks = (content[at : at + step] for at in range(0, len(content), step))
    found = [piece for part in chunks.cut(blocks, offset) for piece in part]
    assert all(digest == chunks.address(data) for digest, data in found)
    return [bytes(data) for _, data in found]


@pytest.mark.parametrize("offset", [0, chunks.DEEP - 2_000_000, chunks.DEEP])
def test_cuts_depend_on_content_and_not_on_how_it_arrives(offset):
    data = NOISE[:3_000_000] + TEXT + NOISE[3_000_000:]
    whole = pieces(data, offset, len(data))
    assert b"".join(whole) == data
    assert max(map(len, whole)) <= chunks.MAX_CHUNK
    assert pieces(data, offset, 4099) == pieces(data, offset) == whole


@pytest.mark.parametrize("offset", [0, chunks.DEEP])
def test_cuts_fall_into_step_again_after_an_insertion(offset):
    assert len(set(pieces(b"inserted" + NOISE, offset)) - set(pieces(NOISE, offset))) == 1


def test_only_noise_deep_in_a_file_is_cut_coarsely():
    assert len(pieces(NOISE, chunks.DEEP)) < len(pieces(NOISE)) / 2
    assert pieces(TEXT, chunks.DEEP) == pieces(TEXT)
