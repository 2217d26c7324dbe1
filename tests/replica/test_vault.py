import json
import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from blake3 import blake3

from cowfs_store.errors import NewerFormat
from cowfs_store.replica import errors, header
from cowfs_store.replica.backend import HEADER_NAME
from cowfs_store.replica.frames import FRAME, PAYLOAD, stored_size
from cowfs_store.replica.location import open_backend
from cowfs_store.replica.vault import Vault

CHEAP = {"passphrase": "open sesame", "cost": 4}
DATA = random.Random(1).randbytes(3 * PAYLOAD + 100)


@pytest.fixture(params=[CHEAP, {"encrypt": False}], ids=["encrypted", "plain"])
def mode(request):
    return request.param


@pytest.fixture
def vault(backend, mode):
    return Vault.init(backend, **mode)


@pytest.fixture
def folder(folder_url):
    return open_backend(folder_url)


def replace(backend, name, stored):
    backend.delete(name)
    backend.put(name, stored)


def rewrite_header(folder, change):
    fields = json.loads(folder.get(HEADER_NAME).splitlines()[0])
    change(fields)
    line = json.dumps(fields).encode()
    replace(folder, HEADER_NAME, line + b"\n" + blake3(line).hexdigest().encode())


def test_objects_of_any_size_read_back(vault):
    for size in [0, 1, PAYLOAD, PAYLOAD + 1, 256 * PAYLOAD, 256 * PAYLOAD + 1]:
        name, data = f"size/{size}", random.Random(size).randbytes(size)
        assert vault.put(name, data) == stored_size(size)
        assert vault.get(name) == data
    assert all(entry.size == stored_size(int(entry.name[5:])) for entry in vault.list())


def test_any_range_reads_back(vault):
    vault.put("pack", DATA)
    edges = [0, 1, PAYLOAD - 1, PAYLOAD, 2 * PAYLOAD + 1, 3 * PAYLOAD, len(DATA)]
    for index, start in enumerate(edges):
        for end in edges[index:]:
            assert vault.get_range("pack", start, end - start) == DATA[start:end]
    for start in [len(DATA) - 1, len(DATA), 10 * len(DATA)]:
        with pytest.raises(errors.ObjectTruncated):
            vault.get_range("pack", start, 2)


def test_a_chunk_costs_one_small_request(folder, monkeypatch):
    vault, asked, fetch = Vault.init(folder, **CHEAP), [], folder.get_up_to
    vault.put("pack", bytes(2_000_000))
    monkeypatch.setattr(folder, "get_up_to", lambda *args: asked.append(args[2]) or fetch(*args))
    assert vault.get_range("pack", 1_000_000, 50_000) == bytes(50_000)
    assert asked == [4 * FRAME]


def test_a_truncated_object_says_so(vault):
    vault.put("pack", DATA)
    stored = vault.backend.get("pack")
    for keep in [0, 10, FRAME, 3 * FRAME, len(stored) - 1]:
        replace(vault.backend, "pack", stored[:keep])
        with pytest.raises(errors.ObjectTruncated, match=r"pack .* truncated"):
            vault.get("pack")
        with pytest.raises(errors.ObjectTruncated):
            vault.get_range("pack", len(DATA) - 5, 5)


def test_damage_spoils_only_the_ranges_that_it_touches(vault):
    vault.put("pack", DATA)
    stored = bytearray(vault.backend.get("pack"))
    stored[FRAME + 500] ^= 1
    replace(vault.backend, "pack", stored)
    with pytest.raises(errors.ObjectAltered, match=r"pack .* altered"):
        vault.get_range("pack", PAYLOAD, 1)
    assert vault.get_range("pack", 0, PAYLOAD) == DATA[:PAYLOAD]


def test_every_changed_byte_is_noticed(folder, mode):
    vault = Vault.init(folder, **mode)
    vault.put("pack", DATA[: PAYLOAD + 20])
    stored = folder.get("pack")
    for position in [*range(50), *range(FRAME - 20, len(stored))]:
        changed = bytearray(stored)
        changed[position] ^= 2
        (folder.path / "pack").write_bytes(changed)
        with pytest.raises(errors.ObjectAltered):
            vault.get("pack")


def test_frames_and_objects_cannot_be_moved(folder, mode, tmp_path):
    vault = Vault.init(folder, **mode)
    foreign = Vault.init(open_backend(tmp_path / "other"), **mode)
    for target, name in [(vault, "one"), (vault, "two"), (foreign, "one")]:
        target.put(name, DATA)
    one, two = folder.get("one"), folder.get("two")
    swapped = one[FRAME : 2 * FRAME] + one[:FRAME] + one[2 * FRAME :]
    for stored in [two, swapped, one[:FRAME] + two[FRAME:], one + b"!", foreign.backend.get("one")]:
        replace(folder, "one", stored)
        with pytest.raises(errors.ObjectAltered):
            vault.get("one")


def test_an_encrypted_replica_shows_no_content_hash_or_secret(folder):
    vault, content = Vault.init(folder, **CHEAP), b"the plans" * 50
    digest = blake3(content).digest()
    vault.put("pack", content + digest)
    visible = b"".join(entry.name.encode() + folder.get(entry.name) for entry in folder.list())
    for secret in [b"the plans", digest, digest.hex().encode(), b"sesame", vault.export_key()]:
        assert secret not in visible


def test_machines_racing_to_set_up_share_one_key(replica_url):
    def join(number):
        vault = Vault.init(open_backend(replica_url), **CHEAP)
        vault.put(f"machines/{number}", bytes([number]))
        return vault

    with ThreadPoolExecutor(4) as pool:
        vaults = list(pool.map(join, range(4)))
    assert len({(vault.id, vault.export_key()) for vault in vaults}) == 1
    assert [vaults[0].get(f"machines/{number}")[0] for number in range(4)] == [0, 1, 2, 3]


def test_a_destination_that_overwrites_is_refused(folder, monkeypatch):
    monkeypatch.setattr(folder, "put", lambda name, data: (folder.path / name).write_bytes(data))
    for _ in ("creating", "joining"):
        with pytest.raises(errors.ReplicaError, match="conditional writes"):
            Vault.init(folder, **CHEAP)


def test_a_wrong_or_absent_key_says_so(backend):
    with pytest.raises(errors.NotAReplica):
        Vault.open(backend)
    Vault.init(backend, **CHEAP)
    for attempt in (Vault.open, Vault.init):
        with pytest.raises(errors.WrongKey, match="Wrong passphrase"):
            attempt(backend, passphrase="open barley")
    with pytest.raises(errors.WrongKey, match="saved key"):
        Vault.open(backend, key=bytes(32))
    with pytest.raises(errors.KeyRequired):
        Vault.open(backend)
    with pytest.raises(errors.EncryptionMismatch):
        Vault.init(backend, encrypt=False)


def test_an_exported_key_opens_without_scrypt(folder, mode, monkeypatch):
    vault = Vault.init(folder, **mode)
    vault.put("x", b"1")
    monkeypatch.delattr(header, "Scrypt")
    assert Vault.open(folder, key=vault.export_key(), expect_id=vault.id).get("x") == b"1"
    with pytest.raises(errors.NotAReplica, match="different replica"):
        Vault.open(folder, key=vault.export_key(), expect_id="0" * 32)


def test_encryption_is_never_dropped_silently(folder):
    for passphrase in (None, ""):
        with pytest.raises(errors.KeyRequired):
            Vault.init(folder, passphrase=passphrase)
    assert not folder.path.exists()
    Vault.init(folder, encrypt=False)
    for secret in ({"passphrase": "open sesame"}, {"key": bytes(32)}):
        with pytest.raises(errors.EncryptionMismatch):
            Vault.open(folder, **secret)


def test_a_lost_header_is_not_replaced_over_the_objects_that_need_it(backend):
    Vault.init(backend, **CHEAP).put("packs/x", b"1")
    backend.delete(HEADER_NAME)
    with pytest.raises(errors.ObjectMissing, match=HEADER_NAME):
        Vault.init(backend, **CHEAP)


def test_a_newer_format_asks_for_an_upgrade(folder):
    vault = Vault.init(folder, **CHEAP)
    vault.put("x", b"1")
    stored = bytearray(folder.get("x"))
    stored[4] = 2
    stored[38:42] = zlib.crc32(stored[:38]).to_bytes(4, "little")
    replace(folder, "x", stored)
    with pytest.raises(NewerFormat):
        vault.get("x")
    rewrite_header(folder, lambda fields: fields.update(format=2, cipher="future"))
    with pytest.raises(NewerFormat, match="format 2"):
        Vault.init(folder, **CHEAP)


def test_a_damaged_header_is_not_blamed_on_the_passphrase(folder):
    Vault.init(folder, **CHEAP)
    stored = folder.get(HEADER_NAME)
    for damaged, error in [
        (b"", errors.ObjectTruncated),
        (stored[:100], errors.ObjectTruncated),
        (stored[:-9], errors.ObjectTruncated),
        (stored.replace(b'"p":2', b'"p":3'), errors.ObjectAltered),
    ]:
        replace(folder, HEADER_NAME, damaged)
        with pytest.raises(error):
            Vault.open(folder, passphrase="open sesame")


def test_a_header_cannot_demand_unbounded_work(folder):
    Vault.init(folder, **CHEAP)
    rewrite_header(folder, lambda fields: fields["wrapping"].update(log2_n=40))
    with pytest.raises(errors.ObjectAltered):
        Vault.open(folder, passphrase="open sesame")


def test_a_key_file_works_however_it_was_saved(folder, tmp_path):
    vault, path = Vault.init(folder, passphrase="caf\u00e9 noir", cost=4), tmp_path / "key"
    for text in ["caf\u00e9 noir", "\ufeffcaf\u00e9 noir\r\n", "cafe\u0301 noir\n\n"]:
        path.write_bytes(text.encode())
        assert Vault.open(folder, passphrase=header.read_passphrase(path)).id == vault.id
    for saved, cause in [("x".encode("utf-16"), "UTF-8"), (b"\n", "empty"), (b"x" * 10**5, "long")]:
        path.write_bytes(saved)
        with pytest.raises(errors.KeyRequired, match=cause):
            header.read_passphrase(path)
