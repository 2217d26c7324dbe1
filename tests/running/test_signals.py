import os
import pty
import signal
import subprocess
import sys

import pytest

from support import BIN, is_running, texts

BUSY = "echo x > a; sh -c 'echo $$; exec sleep 60'; true"


def start(*words, cwd, **options):
    def reset():  # A test runner in the background starts with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    options = {"start_new_session": True, "preexec_fn": reset} | options
    return subprocess.Popen(words, cwd=cwd, stdout=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_stops_the_whole_command_and_its_work_is_saved(plain_ws, number):
    running = start(BIN / "cowfs", "run", "--atomic", "sh", "-c", BUSY, cwd=plain_ws.path)
    grandchild = int(running.stdout.readline())
    running.send_signal(number)
    assert running.wait(30) == 128 + number
    assert not is_running(grandchild) and not plain_ws.mounted
    assert texts(plain_ws.path) == {} and plain_ws.cat("@saved", "a") == b"x\n"


def test_a_command_that_survives_being_stopped_is_not_verified(ws):
    graceful = f"trap 'exit 0' TERM; {BUSY}"
    running = start(BIN / "cowfs", "run", "--test", "true", "sh", "-c", graceful, cwd=ws.path)
    running.stdout.readline()
    running.terminate()
    assert running.wait(30) == 128 + signal.SIGTERM
    assert texts(ws.path) == {} and ws.status().verified is None


def test_a_descendant_that_ignores_the_signal_is_killed_before_the_rollback(ws):
    stubborn = BUSY.replace("echo $$", 'trap "" TERM; echo $$')
    running = start(BIN / "cowfs", "run", "--atomic", "sh", "-c", stubborn, cwd=ws.path)
    grandchild = int(running.stdout.readline())
    running.terminate()
    assert running.wait(30) == 128 + signal.SIGTERM
    assert not is_running(grandchild)


def test_ctrl_c_belongs_to_an_interactive_command(ws):
    ours, terminal = pty.openpty()
    prompt = (
        "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [2]); print(flush=True); "
        "signal.sigwait([2]); open('a', 'w')"
    )
    words = BIN / "cowfs", "run", "--test", "true", sys.executable, "-c", prompt
    running = start(
        "setsid", "--ctty", *words, cwd=ws.path, stdin=terminal, start_new_session=False
    )
    running.stdout.readline()
    os.write(ours, b"\x03")
    assert running.wait(30) == 0
    assert ws.cat("@verified", "a") == b""
    os.close(ours), os.close(terminal)


def test_python_gets_its_keyboard_interrupt_once_the_work_is_saved(ws):
    program = f"import cowfs; cowfs.Workspace.open().run(['sh', '-c', {BUSY!r}]); print('went on')"
    running = start(sys.executable, "-c", program, cwd=ws.path, stderr=subprocess.PIPE)
    running.stdout.readline()
    running.send_signal(signal.SIGINT)
    printed, complaint = running.communicate(timeout=30)
    assert "KeyboardInterrupt" in complaint and not printed
    assert ws.cat("@", "a") == b"x\n"


def test_the_changes_outlive_a_killed_cowfs(plain_ws):
    running = start(BIN / "cowfs", "run", "sh", "-c", BUSY, cwd=plain_ws.path)
    running.stdout.readline()
    os.killpg(running.pid, signal.SIGKILL)
    running.wait(30)
    assert [change.path for change in plain_ws.status().changes] == ["a"]
    plain_ws.rollback()
    assert texts(plain_ws.path) == {}


def test_nohup_still_protects_the_command(ws):
    words = "nohup", BIN / "cowfs", "run", "sh", "-c", "kill -HUP $$ $PPID; echo alive"
    assert start(*words, cwd=ws.path).communicate(timeout=30)[0] == "alive\n"
