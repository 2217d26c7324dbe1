"""Replay, hold and rules, as an HTTP client meets them."""

import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import cowfs
from cowfs.effects import interception
from cowfs.gateway import exchange
from cowfs.gateway.requests import excerpt
from effects.acting import states
from support import cli, cli_json, eventually


@pytest.fixture
def ws(plain_ws):
    plain_ws.checkpoint("start")
    return plain_ws


@pytest.fixture
def client(ws, behind):
    with behind(ws) as made:
        yield made


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
def test_a_write_is_prepared_before_it_leaves_and_confirmed_before_it_returns(
    ws, client, server, method
):
    server.routes["/"] = lambda request: request.answer(" ".join(states(ws)), 201)
    assert client.get(server.url).text == ""
    answer = client.request(method, f"{server.url}/pay", content=b"42")
    assert (answer.status_code, answer.text) == (201, "prepared")
    (effect,) = ws.effects.list()
    assert (effect.state, effect.label, effect.target) == ("confirmed", method, f"{server.url}/pay")
    assert ws.effects.reply(effect.key)["body"] == "prepared"


def test_equal_requests_are_separate_effects_and_each_is_replayed_once(ws, client, server):
    def pay():
        return client.post(f"{server.url}/pay", json={"a": 1, "b": 2}).json()["number"]

    assert [pay(), pay()] == [1, 2]
    assert len(ws.rollback("start").effects) == 2
    assert [pay(), pay(), pay()] == [1, 2, 3]
    ws.rollback("start")
    reordered = client.post(f"{server.url}/pay", json={"b": 2, "a": 1})
    assert reordered.headers["Cowfs-Replayed"] == ws.effects.list()[0].key
    assert [pay(), pay()] == [2, 3]
    assert len(server.writes) == 3


def test_another_request_is_held_until_a_person_allows_it(ws, client, server, project):
    def pay(amount):
        return client.post(f"{server.url}/pay", json=amount)

    pay(1)
    ws.rollback("start")
    held = pay(2)
    key = held.json()["key"]
    assert held.status_code == 409 and f"`cowfs effect allow {key}`" in held.json()["hint"]
    assert ws.effects.request(key)["body"] == "2" and pay(2).json()["key"] == key
    assert client.post(f"{server.url}/other", json=2).status_code == 200
    cli("effect", "allow", key, cwd=project)
    assert [pay(2).status_code, pay(2).status_code] == [200, 409]
    ws.effects.allow(key, always=True)
    assert [pay(3).status_code, pay(4).status_code] == [200, 200]
    ws.rollback("start")
    assert pay(5).status_code == 409
    assert [seen.body for seen in server.writes] == [b"1", b"2", b"2", b"3", b"4"]
    with pytest.raises(cowfs.Refused, match="not a held repeat"):
        ws.effects.allow(ws.effects.list()[0].key)
    assert not ws.fsck().problems


def test_each_branch_replays_what_its_own_files_lack(ws, behind, server):
    def pay(branch):
        with behind(branch) as client:
            return client.post(server.url, json=1).json()["number"]

    pay(ws)
    ws.rollback("start")
    early = ws.fork("early")
    assert pay(ws) == 1
    late = ws.fork("late")
    assert [pay(early), pay(late), pay(early)] == [1, 2, 3]


def test_a_revert_and_a_deleted_fork_leave_effects_to_replay(ws, behind, client, server):
    client.post(f"{server.url}/a")
    ws.write("file", "one")
    ws.revert(ws.checkpoint())
    fork = ws.fork("gone")
    with behind(fork) as other:
        other.post(f"{server.url}/b")
    ws.delete_branch("gone", force=True)
    answers = [client.post(f"{server.url}/{path}") for path in "abab"]
    assert ["Cowfs-Replayed" in answer.headers for answer in answers] == [True, True, False, False]


@pytest.mark.parametrize("seed", range(3))
def test_any_series_of_rollbacks_agrees_with_a_model(ws, client, server, seed):
    """A request gets the oldest equal effect that the files lack, and else it is sent."""
    dice, made, known, points = random.Random(seed), [], set(), {"start": set()}
    for step in range(60):
        roll = dice.random()
        if roll < 0.15:
            points[ws.checkpoint(f"point-{step}")] = set(known)
        elif roll < 0.35:
            ws.rollback(name := dice.choice(list(points)))
            known = set(points[name])
        else:
            path = dice.choice("ab")
            lacking = [n for n, earlier in enumerate(made, 1) if earlier == path and n not in known]
            made += [] if lacking else [path]
            known.add(number := lacking[0] if lacking else len(made))
            assert client.post(f"{server.url}/{path}").json()["number"] == number
    assert len(server.writes) == len(made)


def test_an_idempotency_key_is_the_key(ws, client, server):
    def post(path, key, amount=1):
        return client.post(server.url + path, json=amount, headers={"Idempotency-Key": key})

    assert [post("/pay", "k1").json()["number"] for _ in range(2)] == [1, 1]
    assert ws.effects.show("k1").state == "confirmed"
    assert "another request" in post("/pay", "k1", 2).json()["error"]
    assert post("/mail", "k1").json()["number"] == 2
    ws.rollback("start")
    assert post("/pay", "k2").json()["kind"] == "Held"
    assert post("/pay", "k1").json()["number"] == 1
    assert post("/pay", "k" * 1000).json()["number"] == 3


def test_racing_requests_are_each_sent_or_replayed_once(ws, client, server):
    def race(**headers):
        with ThreadPoolExecutor(8) as pool:
            answers = pool.map(lambda _: client.post(server.url, headers=headers), range(8))
        return [answer.headers.get("Cowfs-Replayed") for answer in answers]

    assert race() == [None] * 8
    ws.rollback("start")
    assert sorted(race()) == sorted(effect.key for effect in ws.effects.list())
    assert race(**{"Idempotency-Key": "one"}).count("one") == 7
    assert len(server.writes) == 9


def test_a_lost_answer_is_unknown_and_is_not_sent_again(ws, client, server):
    server.routes["/"] = lambda request: request.drop()
    assert client.post(server.url).status_code == 502
    (effect,) = ws.effects.list()
    assert effect.state == "unknown" and client.post(server.url).json()["kind"] == "Unsettled"
    with pytest.raises(cowfs.Unsettled):
        ws.rollback("start")
    ws.effects.confirm(effect.key)
    ws.rollback("start")
    assert "was not kept" in client.post(server.url).json()["error"]
    assert len(server.writes) == 1


def test_what_certainly_did_not_happen_may_be_tried_again(ws, client, server):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        refused = client.post(f"http://127.0.0.1:{deaf.getsockname()[1]}/")
    assert (refused.status_code, states(ws)) == (502, ["failed"])
    statuses = iter([429, 500])
    server.routes["/"] = lambda request: request.answer("", next(statuses))
    answers = [client.post(server.url, headers={"Idempotency-Key": "k"}) for _ in range(3)]
    assert [answer.status_code for answer in answers] == [429, 500, 500]


def test_a_client_that_gives_up_leaves_the_answer_to_the_journal(ws, client, server, monkeypatch):
    go_on = threading.Event()
    server.routes["/"] = lambda request: go_on.wait(30) and request.answer("late")
    with pytest.raises(httpx.ReadTimeout):
        client.post(server.url, timeout=0.1)
    go_on.set()
    eventually(lambda: states(ws) == ["confirmed"])
    go_on.clear()
    monkeypatch.setattr(exchange, "GRACE", 0)
    with pytest.raises(httpx.ReadTimeout):
        client.post(server.url, timeout=0.1)
    eventually(lambda: states(ws) == ["confirmed", "unknown"])
    go_on.set()


def test_rivals_cannot_act_before_one_is_picked(ws, behind, client, server):
    rivals = [ws.fork(name, group="fix") for name in "ab"]
    with behind(rivals[0]) as rival:
        assert rival.get(server.url).status_code == 200
        assert "rivals in group 'fix'" in rival.post(server.url).json()["error"]
    assert not server.writes
    ws.pick("a")
    assert client.post(server.url).status_code == 200


def test_rules_pass_journal_and_deny(ws, behind, server):
    rules = [
        {"action": "deny", "path": "/admin/*"},
        {"action": "pass", "host": "127.0.0.1", "method": "post", "path": "/search"},
        {"action": "journal", "method": "GET", "path": "/send"},
    ]
    ws.config.set("gateway.rules", rules)
    with behind(ws) as client:
        for path in "/admin/x", "/%61dmin/x", "//admin/x":
            assert client.put(server.url + path, content=b"x" * 10**6).status_code == 403
        assert not server.seen
        client.post(f"{server.url}/search?q=1")
        client.post(f"{server.url}/v1/chat/completions", json={})
        client.post(f"{server.url}/graphql", json={"query": "{ me }"})
        client.post(f"{server.url}/graphql", json={"query": "mutation { pay }"})
        client.get(f"{server.url}/send")
        assert [(e.label, e.target.rpartition("/")[2]) for e in ws.effects.list()] == [
            *(("POST", "graphql"), ("GET", "send"))
        ]
        assert server.seen[2].body == b'{"query":"{ me }"}'
        ws.config.set("gateway.rules", [{"action": "deny"}])
        eventually(lambda: client.get(server.url).status_code == 403)


def test_credentials_are_not_stored_and_may_change(ws, client, server, project, store_path):
    def echo(request):
        echoed = f"{request.headers['Authorization']} {request.headers['X-Api-Key']}"
        location = "https://name:hunter2-place@127.0.0.1/next?token=hunter2-next"
        request.answer(echoed, Set_Cookie="id=hunter2-cookie", Location=location)

    def post(token):
        return client.post(
            f"{server.url}/hooks/hunter2AbCdEfGh12345678?access_token={token}&q=hunter2-query",
            headers={"Authorization": f"Bearer {token}", "X-Api-Key": "hunter2-key"},
            data={"user": "me", "password": "hunter2-form"},
        )

    server.routes["/"] = echo
    first = post("hunter2-one")
    assert "hunter2-one" in first.text and "hunter2" in first.headers["Set-Cookie"]
    ws.rollback("start")
    assert "Cowfs-Replayed" in post("hunter2-two").headers
    (effect,) = ws.effects.list()
    shown = cli_json("effect", "show", effect.key, cwd=project)
    assert "hunter2" not in str(shown) and "user=me" in shown["request"]["body"]
    assert not any(b"hunter2" in p.read_bytes() for p in store_path.rglob("*") if p.is_file())


@pytest.mark.parametrize(
    "body",
    [
        "user%5Bpassword%5D=hunter2&a=kept",
        "user[password]=a,hunter2&a=kept",
        'name="user[password]"\r\n\r\na hunter2\r\n--\r\nname="a"\r\n\r\nkept',
        'name="password"\r\nContent-Type: text/plain\r\n\r\nhunter2\r\n--\r\nkept',
        '{"tokens": ["hunter2]", "hunter2"], "a": "kept"}',
        '{"credentials": {"id": "me", "pass": "hunter2"}, "a": "kept"}',
        r'{"body": "{\"password\": \"hunter2\"}", "a": "kept"}',
        '{"url": "postgres://me:hunter2@host/kept"}',
        "<password>hunter2</password><a>kept</a>",
    ],
)
def test_a_secret_field_is_masked_however_it_is_written(body):
    stored = excerpt(body.encode())
    assert "hunter2" not in stored and "kept" in stored


def test_forms_are_equal_whatever_divides_their_parts(ws, client, server):
    def upload(content):
        return client.post(server.url, files={"file": content})

    content = random.Random(0).randbytes(3 << 20)
    first = upload(content)
    ws.rollback("start")
    assert upload(content + b"!").status_code == 409
    assert upload(content).json() == first.json() and len(server.writes) == 1


def test_large_answers_are_replayed_up_to_a_limit(ws, client, server):
    content = random.Random(0).randbytes(interception.MAX_REPLY + 1)
    server.routes["/some"] = lambda request: request.answer(content[: 3 << 20])
    server.routes["/all"] = lambda request: request.answer(content)
    assert client.post(f"{server.url}/all").content == content
    client.post(f"{server.url}/some")
    ws.rollback("start")
    assert client.post(f"{server.url}/some").content == content[: 3 << 20]
    assert "was not kept" in client.post(f"{server.url}/all").json()["error"]
    assert len(server.writes) == 2
