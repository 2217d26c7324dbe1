"""A real server counts payments while its client is killed, rolled back and forked."""

import itertools
import json
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

import cowfs


@pytest.fixture
def bank():
    """It takes requests in turn and deduplicates nothing."""

    class Teller(BaseHTTPRequestHandler):
        def do_POST(self):
            server.payments[self.path[1:]] += 1
            self.do_GET()

        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"receipt" if self.path[1:] in server.payments else b"")

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Teller) as server:
        server.payments, server.handle_error = Counter(), lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def pay(bank, ws):
    words = [sys.executable, Path(__file__).with_name("payer.py")]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as payer:

        def pay(order, fatal=None, branch="main", key=None):
            job = {"port": bank.server_port, "folder": str(ws.path), "branch": branch}
            job |= {"key": key or order, "order": order, "fatal": fatal}
            print(json.dumps(job), file=payer.stdin, flush=True)
            return payer.stdout.readline().strip()

        yield pay


def test_the_server_never_counts_two(ws, bank, pay):
    orders, seen = [], set()

    def story(first, second):
        """Die at one step, roll back, die at another in a fork's retry, then finish."""
        order = f"order-{first}-{second}"
        orders.append(order)
        start = ws.checkpoint(message=order)
        (ws.path / "cart").write_text(order)
        died_first = pay(order, first) == "killed"
        effect = ws.effects.get(order)
        seen.add((effect and effect.state, bank.payments[order]))
        if effect and effect.state == "unknown":
            with pytest.raises(cowfs.Unsettled):
                ws.rollback(start)
        assert len(ws.rollback(start, force=True).effects) == bool(effect)
        ws.fork(order)
        if effect:
            assert pay(order, key=f"regenerated-{order}") == "Repeat"
        died_second = pay(order, second, branch=order) == "killed"
        assert [pay(order, branch=branch) for branch in ("main", order)] == ["receipt"] * 2
        return died_first, died_second

    for first in itertools.count():
        for second in itertools.count():
            died_first, died_second = story(first, second)
            if not died_second:
                break
        if not died_first:
            break
    assert bank.payments == dict.fromkeys(orders, 1)
    assert seen >= {(None, 0), ("unknown", 0), ("unknown", 1), ("confirmed", 1)}
