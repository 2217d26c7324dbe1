"""One pass over a plain folder, straight into the store. It reads only what has changed."""

import errno
import os
from collections.abc import Collection
from contextlib import suppress
from stat import S_ISDIR
from typing import NamedTuple

from cowfs.plain import databases, files, helpers, intake, quiet
from cowfs.plain.bulk import Batch, Bulk, Entries
from cowfs.plain.files import Stamps
from cowfs.plain.hints import Hints, Lookout, looked_at
from cowfs.plain.intake import Intake, Unreadable
from cowfs.plain.listing import Listing, Outline, listing_of, scout
from cowfs.progress import Meter, Progress
from cowfs.system import calls, table
from cowfs.system.statx import birth_time
from cowfs.tree.editor import Editor
from cowfs.tree.inode import ROOT, cookie
from cowfs.tree.sealed import SealedTree, join

_DATABASE_ATTEMPTS = 20
_WORTH_A_SCOUT = 20_000  # Entries.


class _Visit(NamedTuple):
    ino: int
    """0 if it has not been looked up."""
    whole: bool
    """Otherwise only the hinted names in it are looked at."""


class Scan:
    """Run inside `Objects.writing`. Programs may go on changing the folder meanwhile."""

    def __init__(
        self,
        top: int,
        tree: SealedTree,
        floor: int,
        stamps: Stamps,
        progress: Progress | None,
        lookout: Lookout | None = None,
        *,
        is_copy: bool = False,
        with_helpers: bool = False,
    ) -> None:
        self._top, self._before, self._lookout = top, tree, lookout
        self._editor = Editor(tree, floor)
        self._first_new = self._editor.layer.next_inode
        self._stamps, self._summaries = stamps, stamps.summaries
        self._meter = Meter("Reading", progress)
        filesystem, self._mounts = table.survey(top)
        self._holding_mounts = {path.rpartition(b"/")[0] for path in self._mounts}
        self._files = quiet.Files(filesystem)
        self._intake = Intake(self._editor, stamps, self._files, self._meter)
        self._intake.is_copy = is_copy
        self._with_helpers = with_helpers
        self._bulk = Bulk(
            top if with_helpers else None,
            self._editor,
            self._files,
            self._meter,
            self._intake.fresh,
        )
        self._scout: helpers.Helper | None = None
        self._scouted: dict[bytes, Outline] = {}
        self._todo: dict[bytes, _Visit] = {}
        self._hints, self._hinted = Hints(), dict[bytes, set[bytes]]()
        self._suspects: Collection[int] = ()
        self._digests: dict[int, int] = {}
        self._entries = 0
        self._sure = True  # That every file in the folder at hand has a stamp.
        self._partial = False
        self.uncovered: set[bytes] = set()
        """What cannot be read, or is another mount. There the tree stays as it was."""
        self.again: set[bytes] = set()
        """Files whose next change may show neither in their times nor to a lookout."""
        self.restless: set[bytes] = set()
        """Files that have changed since the scan began."""
        self.restless_folders: set[bytes] = set()
        self.consistent: set[bytes] = set()
        """The files of databases that were read as of one moment, however busy their writers."""
        self.torn: set[bytes] = set()
        """Databases that never held still for long enough."""

    def run(
        self,
        *,
        only: Collection[bytes] | None = None,
        own_top: bool = True,
        hints: Hints | None = None,
        suspects: Collection[int] = (),
    ) -> SealedTree:
        """`only` limits it to some top-level names. `own_top` reads the top's attributes too.

        No folder is passed over if it holds one of the plain inodes `suspects`.
        """
        summaries, complete = self._summaries, hints is None
        summaries.follow(self._before)
        if complete and summaries.are_outgrown_by(self._stamps.known):
            summaries.digests = {}
        if hints is not None:
            self._hints, self._hinted, self._partial = hints, hints.by_folder(), True
        self._suspects, self._todo = suspects, {b"": _Visit(ROOT, complete)}
        try:
            if complete and only is None and self._wants_a_scout():
                self._scout = helpers.Helper(scout, self._top)
            while self._todo:
                path, visit = self._todo.popitem()
                try:
                    self._scan_folder(path, visit, None if path else only, bool(path) or own_top)
                except Unreadable as failure:
                    self._give_up(path, visit, failure)
                if not self._todo:
                    self._bulk.finish()  # It may find that a file has become a folder.
        finally:
            self._bulk.close()
            if self._scout:
                self._scout.close()
        tree = self._editor.finish()
        self._note_what_is_known(tree, complete)
        return tree

    @property
    def suspects(self) -> set[int]:
        """Hard-linked files that have changed, whose other names this scan may have left out."""
        return self._intake.shared_plain if self._partial else set()

    def _wants_a_scout(self) -> bool:
        """A scout lists folders from the far end. It sets no watches, and knows of no mounts."""
        if not self._with_helpers or self._lookout or self._mounts or self._suspects:
            return False
        is_large = self._summaries.entries >= _WORTH_A_SCOUT
        return is_large and bool(self._summaries.digests) and helpers.spare_cores() > 0

    def _note_what_is_known(self, tree: SealedTree, complete: bool) -> None:
        summaries, known = self._summaries, self._stamps.known
        if complete:
            summaries.digests, summaries.entries = self._digests, self._entries
        else:
            summaries.digests |= self._digests
        summaries.root = tree.root
        if not self._partial:
            known.replace(self._intake.fresh)
            return
        for stamp in self._intake.fresh:
            known.add(stamp)
        for folder in {folder for folder, _ in self._intake.shared_links}:
            if inode := tree.find(folder):
                summaries.forget(tree.path_of(inode.links[0]) if folder != ROOT else b"")

    def _give_up(self, path: bytes, visit: _Visit, failure: Unreadable) -> None:
        if not path:
            raise intake.cannot_scan(failure.code) from failure
        self._summaries.forget(path)
        if failure.code not in intake.GONE:
            self.uncovered.add(path)
        ino = self._ino(path, visit)
        if failure.code in intake.GONE or not self._before.find(ino):
            self._editor.unlink(*self._editor.layer.inode(ino).links[0])
            self._spoil(path.rpartition(b"/")[0])

    def _spoil(self, folder: bytes) -> None:
        self._digests.pop(self._summaries.key(folder), None)
        self._summaries.forget(folder)

    def _ino(self, path: bytes, visit: _Visit) -> int:
        if visit.ino:
            return visit.ino
        inode = self._editor.at(path)
        assert inode, "a summary proves that the tree has the folder's subfolders"
        return inode.ino

    def _scan_folder(
        self, path: bytes, visit: _Visit, only: Collection[bytes] | None, with_attributes: bool
    ) -> None:
        while self._scout and (outlines := self._scout.receive(wait=False)):
            self._scouted |= outlines
        if self._passed_over(path, visit, self._scouted.pop(path, None)):
            return
        try:
            fd = files.open_below(self._top, path)
        except OSError as error:
            raise Unreadable(error.errno) from error
        try:
            listing = self._survey(fd, path) if visit.whole and only is None else None
            outline = listing.outline() if listing else None
            if not self._has_suspect(listing) and self._passed_over(path, visit, outline):
                return
            self._sure = True
            self._summaries.forget(path)
            folder = self._ino(path, visit)
            own, new = self._read_folder(
                fd, path, visit._replace(ino=folder), only, with_attributes, listing
            )
            if outline and self._sure and self._files.is_settled(own):
                self._digests[self._summaries.key(path)] = outline[0]
            if new:
                self._bulk.add(Batch(fd, path, folder, new, self._scan_declined))
        finally:
            os.close(fd)

    def _survey(self, fd: int, path: bytes) -> Listing | None:
        """Begin to watch a folder and its files, then list it. None if that is not simple."""
        lookout = self._lookout
        if lookout:
            lookout.watch_folder(fd, path)
        if path not in self._holding_mounts and (listing := listing_of(fd)):  # One may be dead.
            began = lookout and lookout.watch_files(fd, path, listing.files())
            return listing_of(fd) if began else listing
        with suppress(OSError):
            self._watch(fd, path, set(map(os.fsencode, os.listdir(fd))))
        return None

    def _watch(self, fd: int, path: bytes, names: set[bytes]) -> None:
        if self._lookout:
            ours = (name for name in names if join(path, name) not in self._mounts)
            self._lookout.watch_files(fd, path, looked_at(fd, ours))

    def _has_suspect(self, listing: Listing | None) -> bool:
        among = listing.found if listing and self._suspects else ()
        return any(found.st_ino in self._suspects for found in among)

    def _passed_over(self, path: bytes, visit: _Visit, outline: Outline | None) -> bool:
        if outline is None or visit.ino >= self._first_new:
            return False
        key, (digest, entries, folders) = self._summaries.key(path), outline
        if self._summaries.digests.get(key) != digest:
            return False
        self._digests[key], self._partial = digest, True
        self._entries += entries
        self._meter.add(entries, 0)
        for name in sorted(map(os.fsencode, folders), reverse=True):
            self._todo[join(path, name)] = _Visit(0, True)
        return True

    def _read_folder(
        self,
        fd: int,
        path: bytes,
        visit: _Visit,
        only: Collection[bytes] | None,
        attributes: bool,
        listing: Listing | None,
    ) -> tuple[os.stat_result, Entries]:
        """Also returns the new files that are left to `Bulk`."""
        editor, folder = self._editor, visit.ino
        try:
            # Through ".", which fails if the folder can be listed but not searched.
            own = listing.found[0] if listing else os.stat(".", dir_fd=fd)
            like = intake.inode_like(own, calls.read_xattrs(fd))
            if listing:
                names = listing.all_names()
            elif visit.whole:
                names = set(map(os.fsencode, os.listdir(fd)) if only is None else only)
            else:
                names = self._hinted_in(fd, path)
        except OSError as error:
            raise Unreadable(error.errno) from error
        if attributes:
            like.birth = 0 if path else birth_time(fd)  # Others got theirs when created.
            self._intake.update(folder, like)
        if visit.whole:
            known = {name: ino for _, name, ino in editor.layer.listing(folder)}
        else:
            known = {name: editor.layer.lookup(folder, name) for name in names}
        for name in known.keys() - names:
            editor.unlink(folder, name)
        self._entries += len(names)
        new = self._sort_out(listing, names, known) if listing else []
        queued = len(self._todo)
        busy = self._scan_names(fd, path, folder, names, known, with_databases=only is None)
        if self._files.is_restless(own) and not busy:  # A database's journal comes and goes.
            self.restless_folders.add(path)
        # They are to be taken in the order in which they were met.
        for below, entry in [self._todo.popitem() for _ in range(len(self._todo) - queued)]:
            whole = visit.whole or entry.ino >= self._first_new or below in self._hints.deep
            self._todo[below] = _Visit(entry.ino, whole)
        return own, new

    def _sort_out(self, listing: Listing, names: set[bytes], known: dict[bytes, int]) -> Entries:
        """Take from `names` the files that are unchanged, and the new ones that it returns."""
        apart = {part for name in databases.with_logs(names) for part in databases.parts(name)}
        new, count = [], len(names)
        for name, found in listing.files():
            if name in apart:
                continue
            if not (ino := known.get(name)):
                new.append((name, found))
            elif self._intake.is_unchanged(found, ino):
                names.remove(name)
        self._meter.add(count - len(names), 0)
        new = sorted(self._bulk.choose(new), key=lambda entry: cookie(entry[0]))
        names.difference_update([name for name, _ in new])
        return new

    def _scan_declined(self, batch: Batch, names: set[bytes]) -> None:
        self._sure = True
        busy = self._scan_names(batch.fd, batch.path, batch.folder, names, {}, with_databases=True)
        if not self._sure:
            self._spoil(batch.path)
        with suppress(OSError):  # One may have moved to where the scan has been.
            if not busy and self._files.is_restless(os.fstat(batch.fd)):
                self.restless_folders.add(batch.path)

    def _hinted_in(self, fd: int, path: bytes) -> set[bytes]:
        names = databases.completed(fd, self._hinted.get(path, set()))
        self._watch(fd, path, names)
        return names

    def _scan_names(
        self,
        fd: int,
        path: bytes,
        folder: int,
        names: set[bytes],
        known: dict[bytes, int],
        *,
        with_databases: bool,
    ) -> bool:
        """Returns whether a database is in use there."""
        logged = databases.with_logs(names) & names if with_databases else set()
        for name in [name for name in logged if join(path, name) in self._mounts]:
            # Rolling back only its log would corrupt a database that is mounted in.
            self._mounts |= {join(path, name + end) for end in (*databases.LOGS, b"-shm")}
        live = self._intake.live_databases
        live.clear()
        later = {part for database in logged for part in databases.parts(database)}
        # What is new is stored in the order of a mount's listing, in which it will be read.
        for name in sorted(names - later, key=None if known else cookie):
            self._scan_name(fd, path, folder, name, known.get(name, 0))
        for name in sorted(logged | live.keys()) if with_databases else ():
            self._scan_database(fd, path, folder, name)
        return bool(live)

    def _scan_database(self, fd: int, path: bytes, folder: int, name: bytes) -> None:
        live, parts = self._intake.live_databases, databases.parts(name)

        def read(part: bytes) -> None:
            self._scan_name(fd, path, folder, part, self._editor.layer.lookup(folder, part))

        for _ in range(_DATABASE_ATTEMPTS):
            with databases.held_still(self._files, fd, name):
                before = intake.version_at(fd, name)
                for part in parts:
                    read(part)
                # A write that was under way, or came within one tick of the clock, moves no time.
                if (first := live.get(name)) and intake.version_at(fd, name) == before:
                    read(name)
                if live.get(name) == first and intake.version_at(fd, name) == before:
                    self.consistent.update(join(path, part) for part in (*parts, name + b"-shm"))
                    return
            if before and before[-1] > 4 * intake.WORTH_REREADING:
                break
        if name in live:
            self.torn.add(join(path, name))

    def _scan_name(self, fd: int, path: bytes, folder: int, name: bytes, ino: int) -> None:
        below = join(path, name)
        self._editor.relieve()
        self._meter.add(1, 0)
        for _ in range(0 if below in self._mounts else intake.ATTEMPTS):
            try:
                try:
                    found = os.lstat(name, dir_fd=fd)
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ENAMETOOLONG):
                        raise Unreadable(error.errno) from error
                    self._editor.unlink(folder, name)
                    self._todo.pop(below, None)
                    return
                taken = self._intake.take(fd, folder, name, found, ino)
            except Unreadable as failure:
                if failure.code in intake.CHANGED:
                    continue
                break
            if S_ISDIR(found.st_mode):
                self._todo[below] = _Visit(taken, True)
            else:
                self._todo.pop(below, None)
                self._note_doubts(below, taken)
            return
        self._sure = False
        self.uncovered.add(below)

    def _note_doubts(self, path: bytes, ino: int) -> None:
        taken = self._intake
        if ino in taken.unstamped:
            self._sure = False
        if ino in taken.with_writer or (ino in taken.unstamped and self._files.may_have_stamps):
            self.again.add(path)
        if ino in taken.restless:
            self.restless.add(path)
