"""The journal shows tampering, and forgets only payloads."""

import pytest

import cowfs
from cowfs.effects import journal
from cowfs_store.store import Store

SECRET = "card 4111-1111"


@pytest.fixture
def writing(plain_ws):
    plain_ws.effects.once("a", lambda: SECRET, label="pay")
    plain_ws.effects.once("b", lambda: "x" * 10_000 + SECRET, request="harmless")
    return lambda: Store.open(plain_ws.store).catalogue.writing(plain_ws.id)


def edit(rows):
    link = rows.get(journal.LINK, f"{1:012d}")
    rows.put(journal.LINK, f"{1:012d}", journal.Link(link.body.replace(b"pay", b"ask"), link.hash))


def cut_off_with_its_tip(rows):
    rows.delete(journal.LINK, f"{4:012d}")
    rows.put(journal.TIP, "", journal.Tip(3, rows.get(journal.LINK, f"{3:012d}").hash))


@pytest.mark.parametrize(
    ("tamper", "problem"),
    [
        (edit, "entry 1 does not match"),
        (lambda rows: rows.delete(journal.LINK, f"{2:012d}"), "entry 2 has been removed"),
        (lambda rows: rows.delete(journal.LINK, f"{4:012d}"), "ends at entry 3"),
        (cut_off_with_its_tip, "disagree about effect 'b'"),
        (lambda rows: rows.delete(journal.LATEST, "a"), "disagree about effect 'a'"),
    ],
)
def test_fsck_finds_an_edited_removed_or_cut_off_entry(plain_ws, writing, tamper, problem):
    assert plain_ws.fsck().ok
    with writing() as rows:
        tamper(rows)
    report = plain_ws.fsck()
    assert not report.ok
    assert problem in str(report)


def test_payloads_survive_gc_and_never_lie_in_the_store_as_plain_text(plain_ws, writing):
    plain_ws.gc()
    assert plain_ws.effects.reply("a") == SECRET
    assert plain_ws.effects.reply("b").endswith(SECRET)
    assert plain_ws.effects.once("c", lambda: "after gc") == "after gc"
    assert SECRET.encode() not in (plain_ws.store / "catalogue.mdb").read_bytes()


def test_an_erased_payload_leaves_the_disk_and_the_key_stays_spent(plain_ws, writing):
    objects = Store.open(plain_ws.store).objects
    with writing() as rows:
        secret = journal.get(rows, "a").sealed["reply"].secret
    plain_secret = objects.get(secret)
    plain_ws.effects.erase("a", dry_run=True)
    assert plain_ws.effects.reply("a")
    plain_ws.effects.erase("a")
    plain_ws.gc()
    assert not any(plain_secret in pack.read_bytes() for pack in objects.folder.iterdir())
    with pytest.raises(cowfs.NotFound, match="erased"):
        plain_ws.effects.once("a", pytest.fail, label="pay")
    assert plain_ws.effects.request("b") == "harmless"
    assert plain_ws.fsck().ok


def test_purging_a_file_erases_the_payloads_that_quote_it(plain_ws, writing):
    (plain_ws.path / "card").write_text(SECRET + "\n")
    plain_ws.checkpoint()
    (plain_ws.path / "card").unlink()
    plain_ws.purge("card", content=True)
    for key in "ab":
        with pytest.raises(cowfs.NotFound, match="erased"):
            plain_ws.effects.reply(key)
    assert plain_ws.effects.request("b") == "harmless"


def test_a_hold_stops_new_effects_but_not_replays(plain_ws, writing):
    with writing() as rows:
        journal.hold_new_effects(rows, "This is a clone.")
    assert plain_ws.effects.once("a", pytest.fail) == SECRET
    with pytest.raises(cowfs.Refused, match="This is a clone"):
        plain_ws.effects.once("new", pytest.fail)
    assert plain_ws.effects.acknowledge()
    assert plain_ws.effects.once("new", lambda: 1) == 1
