"""A branch's own folder: its plain files, hidden while a mount is over them.

The folder's row records each intent, so whoever comes next resumes after a crash:

    phase "plain"    the files are in place, and hold `plain_root`
    phase "moving"   some are in place and some hidden; the cure is to bring them all up
    phase "hidden"   all are hidden, and the store has the current files

If `plain_root` is not the branch's root, a write-back is due.
"""

import errno
import os
import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from stat import S_IMODE, S_ISDIR, S_IWUSR
from typing import Self

from msgspec import structs

from cowfs import rows as tables
from cowfs.errors import Busy, Error, Refused
from cowfs.git import subfolder
from cowfs.history import uncovered
from cowfs.history.diff import Delta, equivalent, real_deltas
from cowfs.history.restore import carry
from cowfs.history.uncovered import some
from cowfs.plain import files
from cowfs.plain.displaced import PREFIX, Displaced
from cowfs.plain.donor import Donor
from cowfs.plain.files import Stamps
from cowfs.plain.hints import Lookout
from cowfs.plain.ingest import Scan
from cowfs.plain.reading import Reader
from cowfs.plain.writeback import WriteBack
from cowfs.progress import Progress
from cowfs.rows import MAIN, Checkpoint, Label
from cowfs.system import calls, table
from cowfs.text import quoted
from cowfs.tree.branch import LiveBranch
from cowfs.tree.editor import Editor, empty_tree
from cowfs.tree.inode import ROOT
from cowfs.tree.sealed import SealedTree, folders_above
from cowfs_store import disk
from cowfs_store.store import Store

HIDDEN, NOTE = ".cowfs-files-{}", "COWFS-README-{}.txt"
_ATTEMPTS = 4
_SHARE_WORTH_A_SCAN = 20  # One in so many entries.
_NOTE_TEXT = """\
This folder is a cowfs workspace, and you are not seeing its files.

If you entered it before it was mounted, run:  cd .
If the mount is gone (after a reboot, say), your current files are safe in the store
{store}
and either of these, run here, brings them back:

    cowfs --store {store} mount      (then: cd .)
    cowfs --store {store} unmount    (to make this an ordinary folder again)

Without cowfs, the folder {hidden} holds the files as they were when the
mount began. Later changes are only in the store.
"""


class Folder:
    """The caller holds the branch's lock. Open it while nothing is mounted there."""

    def __init__(
        self,
        store: Store,
        workspace: str,
        progress: Progress | None = None,
        branch: str = MAIN,
        *,
        top: int | None = None,
    ) -> None:
        """`top` is a descriptor of the folder, for when a mount covers it."""
        self.store, self.workspace, self.progress = store, workspace, progress
        self.notices: list[str] = []
        self._uncovered: set[bytes] = set()  # As of the latest scan.
        self._unsettled: set[bytes] = set()
        self._stamped = 0  # Files, by the latest write-back.
        self.lookout: Lookout | None = None
        with store.catalogue.reading(workspace) as rows:
            self.row = tables.get_folder(rows, branch)
            home = tables.branch_folder(store, tables.get_branch(rows, branch))
        if top is None and store.path.resolve().is_relative_to(self.row.folder.resolve()):
            raise Refused(
                f"The store {quoted(store.path)} is inside the workspace that it saves.",
                hint="Move it out again: a rollback would delete it.",
            )
        self._stamps_path = home / "stamps"
        self._hidden, self._note = (name.format(workspace).encode() for name in (HIDDEN, NOTE))
        with disk.explained("open the workspace's folder"):
            self._top = os.open(self.row.folder, files.FOLDER) if top is None else top

    @property
    def top(self) -> int:
        return self._top

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._top)

    @cached_property
    def stamps(self) -> Stamps:
        return Stamps(self._stamps_path)

    def catch_up(self, branch: LiveBranch, *, settle: bool = True) -> None:
        """Finish interrupted work, then take in the edits made to the plain files."""
        if self.row.phase == "moving":
            self._bring_up()
        if self.row.plain_root != branch.base.root:
            self.write_back(branch, self._top, scan_first=True)
        with branch.paused():
            branch.seal()
            old = branch.base
            new = self._scan(self._top, old, branch.files.layer.next_inode, settle=settle)
            branch.uncovered = uncovered.as_text(self._uncovered)
            branch.unsettled = uncovered.as_text(self._unsettled)
            if new.root != old.root:
                with self.store.publishing(self.workspace) as rows:
                    next_inode = max(branch.files.layer.next_inode, new.next_inode())
                    row = tables.get_branch(rows, branch.name)
                    row = structs.replace(row, root=new.root, next_inode=next_inode)
                    rows.put(tables.BRANCH, branch.name, row)
                    tables.update_folder(rows, branch.name, plain_root=new.root)
                self.row = structs.replace(self.row, plain_root=new.root)
                unsaved = branch.unsaved
                branch.install(row, branch.head, new)
                if unsaved or any(real_deltas(old, new)):
                    branch.note_outside_edits()
        self._save_stamps()

    def write_back(
        self, branch: LiveBranch, top: int | None = None, *, scan_first: bool
    ) -> list[bytes]:
        """Make the plain files hold the branch's sealed tree, saving any that are news to it.

        Returns the paths that could not be changed.
        """
        top = self._top if top is None else top
        with self.store.objects.writing(), disk.explained("write the files back"):
            known, wanted = self._tree(self.row.plain_root), branch.base
            for _ in range(_ATTEMPTS):
                found = known
                if scan_first:
                    found = self._scan(top, known, branch.files.layer.next_inode)
                    self._save_aside(found, _unexplained(known, found, wanted))
                writer = self._write(
                    top, found, wanted, self.stamps, self._uncovered, top == self._top
                )
                if not writer.raced:
                    break
                scan_first = True
            if writer.failed:
                path, error = max(writer.failed.items())
                if top != self._top:  # Or what was written in the mount would seem to be undone.
                    raise error
                self.notices.append(
                    f"Could not change {some(sorted(writer.failed))} ({quoted(path)}: "
                    f"{error.strerror}). All else was done. Mend that, then finish the work with "
                    f"`cowfs rollback {branch.head.id}`."
                )
            if found.root != known.root:  # An interrupted run may not have synced what it wrote.
                calls.sync_filesystem(top)
            if writer.incomplete:
                self.notices.append(
                    "This user or filesystem could not set the owner, xattrs or type of "
                    f"{some(writer.incomplete)}. The checkpoints still hold them."
                )
            self._record(plain_root=wanted.root)
            self._stamped = writer.stamped
            self.stamps.summaries.follow(wanted)
        self._save_stamps()
        return sorted(writer.failed)

    def clear(self, branch: LiveBranch) -> None:
        """Take in a fork's edits, and remove its files. Cut short, it leaves a write-back due."""
        if self.row.phase == "moving":
            self._bring_up()
        branch.seal(compact=True)
        if current := self.row.plain_root == branch.base.root:
            self.catch_up(branch)
        with self.store.objects.writing(), disk.explained("remove the fork's files"):
            found = known = self._tree(self.row.plain_root)
            if not current:  # Finishing that write-back may take room that the disk lacks.
                found = self._scan(self._top, known, branch.files.layer.next_inode)
                self._save_aside(found, _unexplained(known, found, branch.base))
            nothing = empty_tree(self.store.forest)
            self._record(plain_root=nothing.root)
            self._write(self._top, found, nothing, self.stamps, self._uncovered, False)
        self.save_strays(saved=found)

    def hide(self) -> None:
        """Leave only a note, so that nobody who looks beneath the mount takes old files for new."""
        self._record(phase="moving")
        try:
            with disk.explained("move the plain files aside"):
                names = self._names(self._top)
                os.mkdir(self._hidden, 0o700, dir_fd=self._top)
                self._write_note()
                os.fsync(self._top)  # The hidden folder must outlast what moves into it.
                with self._hidden_folder() as hidden:
                    stuck = self._move(names, self._top, hidden)
            self._record(phase="hidden")
        except Error:
            self._bring_up()
            raise
        if stuck:
            self._hide_by_copy(stuck)

    def reveal(self, branch: LiveBranch) -> None:
        """Make the folder plain and current again."""
        if branch.name == MAIN:
            subfolder.withdraw(self.row.folder, self.workspace)
        branch.seal(compact=True)
        self.save_strays()
        with disk.explained("open the hidden folder"):
            if not self._is_present(self._hidden):
                # Someone cleared the folder. The store has every file, so write them all.
                with self.store.objects.writing():
                    self._record(plain_root=empty_tree(self.store.forest).root)
                os.mkdir(self._hidden, 0o700, dir_fd=self._top)
                os.fsync(self._top)
            with self._hidden_folder() as hidden:
                self.write_back(branch, hidden, scan_first=True)
                self._summarise(branch, hidden)
        self._record(phase="moving")
        self._bring_up()

    def refresh_hidden(self, branch: LiveBranch) -> None:
        """Bring the hidden files up to date while the mount stays."""
        if self._is_present(self._hidden):
            with disk.explained("open the hidden folder"), self._hidden_folder() as hidden:
                self.write_back(branch, hidden, scan_first=True)

    def save_strays(
        self, names: Sequence[bytes] | None = None, saved: SealedTree | None = None
    ) -> None:
        """Remove what lies beside the hidden folder. Save and report what `saved` lacks of it."""
        if not (names := self._names(self._top) if names is None else names):
            return
        with self.store.objects.writing(), disk.explained("save what lay beneath the mount"):
            nothing, stamps = empty_tree(self.store.forest), Stamps(None)
            saved = saved or nothing
            scan = Scan(self._top, saved, 0, stamps, self.progress)
            found = scan.run(only=names, own_top=False)
            self._save_aside(found, list(real_deltas(saved, found, names)))
            writer = self._write(self._top, found, nothing, stamps, scan.uncovered, False)
        if left := sorted({*scan.uncovered, *writer.failed}):
            self.notices.append(f"Left in the plain folder as it is: {some(left)}.")

    def refuse_to_hide_uncovered(self) -> None:
        """Mounting has just taken a checkpoint, which says what the mount would lack."""
        if mounts := table.survey(self._top)[1]:
            raise Refused(
                f"There is another mount inside the workspace, at {some(sorted(mounts))}.",
                hint="Unmount it first, since cowfs would hide it. Or do not mount: checkpoints "
                "and rollbacks work on the plain folder.",
            )
        if paths := self._head().uncovered:
            raise Refused(
                f"Cannot read {some(paths, quoted)}, so a mount would hide it.",
                hint="Make it readable or move it out. Or do not mount: checkpoints and rollbacks "
                "work on the plain folder.",
            )

    def _write(
        self,
        top: int,
        old: SealedTree,
        new: SealedTree,
        stamps: Stamps,
        spared: Collection[bytes],
        own_top: bool,
    ) -> WriteBack:
        writer = WriteBack(top, old, new, stamps, self.progress)
        with ExitStack() as stack:
            if self.row.branch != MAIN and not self._tree(self.row.plain_root).inode(ROOT).size:
                writer.donor = self._donor(stack)
            writer.run(
                own_top=own_top,
                uncovered=spared,
                save=lambda displaced: self._save_displaced(top, displaced, old),
            )
        return writer

    def _summarise(self, branch: LiveBranch, top: int) -> None:
        """After a large write-back, spare the next command comparing each file with the tree."""
        entries = self.stamps.summaries.entries
        if self._stamped > max(files.FEW_FILES, entries // _SHARE_WORTH_A_SCAN):
            with suppress(Error), self.store.objects.writing():
                self._scan(top, branch.base, branch.files.layer.next_inode, settle=False)
                self.stamps.summaries.follow(branch.base)  # Any news is for the next scan to find.
            self._save_stamps()

    def _donor(self, stack: ExitStack) -> Donor | None:
        """For a fork's empty folder: that of its parent, or else main's."""
        with self.store.catalogue.reading(self.workspace) as rows:
            parent = tables.get_branch(rows, self.row.branch).parent or MAIN
            row = tables.find_folder(rows, parent) or tables.get_workspace(rows)
        with suppress(Error):
            if row.phase == "plain":
                other = stack.enter_context(Folder(self.store, self.workspace, None, row.branch))
                return Donor(other._top, self._tree(row.plain_root), other.stamps)
        return None

    def _save_displaced(self, top: int, displaced: Displaced, saved: SealedTree) -> None:
        """Those that `saved` lacks become a side checkpoint, under the paths that they had."""
        scan = Scan(top, empty_tree(self.store.forest), 0, Stamps(None), self.progress)
        found = scan.run(only=[displaced.folder], own_top=False)
        if scan.uncovered:
            raise Error(
                f"Cannot read {some(sorted(scan.uncovered))}, which a program was writing.",
                hint="Move it out of the workspace; the next cowfs command finishes the work.",
            )
        editor, news = Editor(saved), []
        for name, path in displaced.paths.items():
            inode = found.at(name)
            if inode and not equivalent(saved, saved.at(path), found, inode):
                for folder in folders_above(path):
                    if (there := editor.at(folder)) and not there.is_folder:
                        editor.remove(folder)
                editor.copy(path, found, inode)
                news.append(path)
        if news:
            side = self._add_side(editor.finish(), "written while cowfs was replacing it")
            self.notices.append(
                f"A program wrote to {some(sorted(set(news)))} while cowfs was replacing the "
                f"files. What it wrote is saved as checkpoint {side.id}: see "
                f"`cowfs show {side.id}`, and take what you want with `cowfs restore`."
            )

    def _hide_by_copy(self, names: list[bytes]) -> None:
        """overlayfs cannot rename a folder that came with a container's image.

        The phase is "hidden" by now, so after a crash the store has the files, and what is left
        of the originals counts as strays.
        """
        with self.store.objects.writing(), disk.explained("copy the plain files aside"):
            whole = self._tree(self.row.plain_root)
            moved = carry(whole, whole, [Delta(name, None, None) for name in names], 0)
            self._record(plain_root=moved.root)
            with self._hidden_folder() as hidden:
                found = self._scan(hidden, moved, whole.next_inode())
                self._save_aside(found, _unexplained(moved, found, whole))
                WriteBack(hidden, found, whole, self.stamps, self.progress).run(own_top=False)
            self._record(plain_root=whole.root)
            self.save_strays(names, whole)
        self.stamps.save()

    def _bring_up(self) -> None:
        with disk.explained("move the plain files back"):
            if self._is_present(self._hidden):
                with self._hidden_folder() as hidden:
                    names = self._names(hidden)
                    self.save_strays([name for name in names if self._is_present(name)])
                    self._move(names, hidden, self._top)
                os.rmdir(self._hidden, dir_fd=self._top)
            with suppress(FileNotFoundError):
                os.unlink(self._note, dir_fd=self._top)
            tree = self._tree(self.row.plain_root)
            writer = WriteBack(self._top, tree, tree, self.stamps, None)
            writer.set_attributes(self._top, b"", tree.inode(ROOT))
            os.fsync(self._top)
        self._record(phase="plain")

    def _move(self, names: list[bytes], source: int, destination: int) -> list[bytes]:
        """Returns the names that this filesystem cannot rename."""
        tree, stuck = self._tree(self.row.plain_root), []
        for name in names:
            try:
                before = os.lstat(name, dir_fd=source)
            except FileNotFoundError:  # Removed since the folder was listed.
                continue
            if os.access(name, os.F_OK, dir_fd=destination, follow_symlinks=False):
                raise Busy(
                    f"{quoted(name)} was created while cowfs was moving the folder's files.",
                    hint="Stop the program that writes there, then run `cowfs unmount`.",
                )
            locked = S_ISDIR(before.st_mode) and not before.st_mode & S_IWUSR
            if locked:  # Moving a folder rewrites its "..".
                os.chmod(name, S_IMODE(before.st_mode) | S_IWUSR, dir_fd=source)
            try:
                os.rename(name, name, src_dir_fd=source, dst_dir_fd=destination)
            except OSError as error:
                if locked:
                    os.chmod(name, S_IMODE(before.st_mode), dir_fd=source)
                if error.errno != errno.EXDEV:
                    raise
                stuck.append(name)
                continue
            if locked:
                os.chmod(name, S_IMODE(before.st_mode), dir_fd=destination)
            # A move changes ctime. Carry the stamp over, or the file would be read again.
            if (inode := tree.at(name)) and Stamps.of(before, inode) in self.stamps.known:
                after = os.lstat(name, dir_fd=destination)
                if (after.st_size, after.st_mtime_ns) == (before.st_size, before.st_mtime_ns):
                    self.stamps.known.add(Stamps.of(after, inode))
        os.fsync(destination)
        os.fsync(source)
        self.stamps.save()
        return stuck

    def _save_aside(self, found: SealedTree, news: list[Delta]) -> None:
        if not news:
            return
        with suppress(Error):  # Laid over the head, it shows as just those changes.
            found = carry(self._tree(bytes.fromhex(self._head().root)), found, news, 0)
        side = self._add_side(found, "written to the plain folder, outside cowfs")
        self.notices.append(
            f"{some([delta.path for delta in news])} changed in the plain folder while the store "
            f"held the current files. That is saved as checkpoint {side.id} and not merged: "
            f"see `cowfs show {side.id}`, and take what you want with `cowfs restore`."
        )

    def _add_side(self, tree: SealedTree, message: str) -> Checkpoint:
        label, paths = Label(kind="side", message=message), uncovered.as_text(self._uncovered)
        side = tables.new_checkpoint(label, self.row.branch, (self._head(),), tree.root, paths)
        with self.store.publishing(self.workspace) as rows:
            tables.add_checkpoint(rows, side)
        return side

    def _head(self) -> Checkpoint:
        with self.store.catalogue.reading(self.workspace) as rows:
            return tables.get_checkpoint(rows, tables.get_branch(rows, self.row.branch).head)

    def _scan(self, top: int, tree: SealedTree, floor: int, *, settle: bool = True) -> SealedTree:
        reader = Reader(top, floor, self.stamps, self.progress, self.lookout)
        reader.is_copy = self.row.branch != MAIN
        # A mount process reads the hidden files, and Python itself may lie in its mount.
        reader.with_helpers = top == self._top
        found = reader.read(tree, own_top=top == self._top, settle=settle)
        self._uncovered, self._unsettled = reader.uncovered, reader.unsettled
        return found

    def _save_stamps(self) -> None:
        if self.lookout is None:  # A watcher saves them when nobody is waiting.
            self.stamps.save()

    def _write_note(self) -> None:
        store = shlex.quote(str(self.store.path))
        text = os.fsencode(_NOTE_TEXT.format(store=store, hidden=self._hidden.decode()))
        note = os.open(self._note, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644, dir_fd=self._top)
        try:
            disk.write(note, (text,), len(text), 0)
            disk.sync(note)
        finally:
            os.close(note)

    @contextmanager
    def _hidden_folder(self) -> Iterator[int]:
        fd = files.open_below(self._top, self._hidden)
        try:
            yield fd
        finally:
            os.close(fd)

    def _names(self, fd: int) -> list[bytes]:
        return sorted(set(map(os.fsencode, os.listdir(fd))) - {self._hidden, self._note})

    def _is_present(self, name: bytes) -> bool:
        return os.access(name, os.F_OK, dir_fd=self._top, follow_symlinks=False)

    def _tree(self, root: bytes) -> SealedTree:
        return SealedTree(self.store.forest, root)

    def _record(self, **changes: object) -> None:
        with self.store.publishing(self.workspace) as rows:
            tables.update_folder(rows, self.row.branch, **changes)
        self.row = structs.replace(self.row, **changes)


def _unexplained(known: SealedTree, found: SealedTree, wanted: SealedTree) -> list[Delta]:
    """What is neither the old state nor a step toward the new."""
    return [
        delta
        for delta in real_deltas(known, found)
        if not delta.path.rpartition(b"/")[2].startswith(files.TEMPORARY)
        and not (delta.path.startswith(PREFIX) and delta.new and delta.new.is_folder)
        and not equivalent(found, delta.new, wanted, target := wanted.at(delta.path))
        and not (delta.new and delta.new.is_folder and target and target.is_folder)
    ]
