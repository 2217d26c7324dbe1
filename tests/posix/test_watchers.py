"""File watchers see what a rollback, restore or merge changes."""

import os
import shutil
import subprocess
import threading
from contextlib import ExitStack

import pytest

from support import cli, eventually, picture, sh, texts, write


class Watcher:
    def __init__(self, log, marker):
        self.log, self.marker, self.seen = log, marker, 0

    def events(self):
        """Everything since the last call. A last event of our own shows that all has come."""
        self.marker.mkdir()
        self.marker.rmdir()
        eventually(lambda: sum(self.marker.name in line for line in self._unread()) >= 2)
        lines = self._unread()
        self.seen += len(lines)
        return [line for line in lines if self.marker.name not in line]

    def _unread(self):
        return self.log.read_text().split("\n")[self.seen : -1]


@pytest.fixture
def watch(project, tmp_path):
    """Start a watcher in `project`. It must also watch the folder that holds `marker`."""
    with ExitStack() as stack:

        def start(*command, marker=project / "marker"):
            if not shutil.which(command[0]):
                pytest.skip(f"{command[0]} is not installed")
            log, notes = tmp_path / "events", tmp_path / "notes"
            with log.open("w") as out, notes.open("w") as err:
                process = subprocess.Popen(command, cwd=project, stdout=out, stderr=err)
            stack.enter_context(process)
            stack.callback(process.kill)
            eventually(lambda: "established" in notes.read_text())
            return Watcher(log, marker)

        yield start


def inotifywait(*words, events="create,delete,modify,attrib"):
    return "inotifywait", "-m", "--format", "%e %w%f", "-e", events, *words


def test_a_rollback_raises_the_events_of_the_equivalent_edits(ws, project, watch):
    sh("mkdir src old; echo 1 | tee src/edited src/gone same mode old/f; ln -s same link", project)
    sh("mkfifo fifo; touch kind", project)
    before, wanted = ws.checkpoint(), picture(project)
    sh("echo 2 >src/edited; rm -r src/gone old link fifo kind; mkdir new kind", project)
    sh("touch src/added; chmod 600 mode", project)
    watcher = watch(*inotifywait("-r", "."))

    ws.rollback(before.id)

    assert picture(project) == wanted
    assert {line for line in watcher.events() if not line.endswith("/")} == {
        *("MODIFY ./src/edited", "CREATE ./src/gone", "MODIFY ./src/gone", "DELETE ./src/added"),
        *("CREATE,ISDIR ./old", "DELETE,ISDIR ./new", "ATTRIB ./mode"),
        *("CREATE ./link", "MODIFY ./link", "CREATE ./fifo", "MODIFY ./fifo"),
        *("DELETE,ISDIR ./kind", "CREATE ./kind", "MODIFY ./kind"),
    }


def test_waking_watchers_changes_nothing(ws, project, watch):
    write(project, {"a": "1", "gone": "1"})
    before = ws.checkpoint()
    sh("echo 2 >a; mv gone added", project)
    watcher = watch(*inotifywait("."))
    ws.rollback(before.id)
    assert watcher.events()
    saved = ws.rollback(before.id).saved  # Which undoes the marker.
    assert saved.id != before.id
    assert ws.checkpoint(only_if_changed=True).id == before.id
    assert texts(project) == {"a": "1", "gone": "1"}


def test_watchers_of_one_file_or_a_removed_folder_hear_of_it(ws, project, watch, tmp_path):
    write(project, {"app.py": "1"})
    before = ws.checkpoint()
    write(project, {"app.py": "2", "built/deep/out": "2"})
    (tmp_path / "outside").mkdir()
    events = "create,delete,modify,close_write,delete_self"
    command = inotifywait("app.py", "built/deep", tmp_path / "outside", events=events)
    watcher = watch(*command, marker=tmp_path / "outside" / "marker")

    ws.rollback(before.id)

    assert set(watcher.events()) == {
        *("MODIFY app.py", "CLOSE_WRITE,CLOSE app.py", "DELETE_SELF app.py"),
        *("DELETE built/deep/out", "DELETE_SELF built/deep/"),
    }
    assert texts(project) == {"app.py": "1"}


def test_a_folder_that_a_rollback_moves_back_stays_usable(ws, project, watch):
    write(project, {"first/f": "1"})
    before = ws.checkpoint()
    (project / "first").rename(project / "second")
    inside = os.open(project / "second", os.O_RDONLY)
    watcher = watch(*inotifywait("."))

    ws.rollback(before.id)

    assert watcher.events() == ["DELETE,ISDIR ./second", "CREATE,ISDIR ./first"]
    os.mkdir("made", dir_fd=inside)
    os.close(inside)
    assert sorted(os.listdir(project / "first")) == ["f", "made"]


def test_restore_and_merge_wake_watchers_too(ws, project, watch):
    write(project, {"a": "1"})
    cli("checkpoint", "start", cwd=project)
    side = project.parent / "side"
    cli("fork", "side", side, cwd=project)
    write(side, {"b": "from the fork"})
    write(project, {"a": "2"})
    watcher = watch(*inotifywait("."))

    cli("restore", "start", "a", cwd=project)
    assert "MODIFY ./a" in watcher.events()
    cli("merge", "side", cwd=project)
    assert "CREATE ./b" in watcher.events()


def test_node_reads_the_restored_files_when_it_is_woken(ws, project, watch):
    names = [f"m{number}.js" for number in range(100)]
    write(project, dict.fromkeys(names, "old"))
    before = ws.checkpoint()
    write(project, dict.fromkeys([*names[:50], "extra.js"], "new"))
    for name in names[50:]:
        (project / name).unlink()
    script = """
        fs.watch(".", (_, name) => {
            fs.readdirSync(".");
            let text = "absent";
            try { text = fs.readFileSync(name, "utf8"); } catch {}
            console.log(name, text);
        });
        console.error("established");
    """
    watcher = watch("node", "-e", script)

    ws.rollback(before.id)

    assert set(watcher.events()) == {"extra.js absent", *(f"{name} old" for name in names)}


def test_a_program_that_works_during_the_wake_loses_nothing(ws, project, watch):
    names = [f"{number}" for number in range(150)]
    before = ws.checkpoint()
    for name in names:
        (project / name).mkdir()
    watch(*inotifywait("."))
    failures = []

    def rebuild():
        try:
            eventually(lambda: not os.listdir(project))
            for name in sorted(names, reverse=True):
                (project / name).mkdir(exist_ok=True)
                (project / name / "f").write_text(name)
        except OSError as error:
            failures.append(error)

    (builder := threading.Thread(target=rebuild)).start()
    ws.rollback(before.id)
    builder.join()

    assert failures == []
    assert texts(project) == {f"{name}/f": name for name in names}
