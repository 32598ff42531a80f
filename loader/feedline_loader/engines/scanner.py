"""Checking a batch's JPEGs and getting their entry points, before any of them is decoded."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

from feedline_loader.images.splicing import EntryPoints, Outcome, scan
from feedline_loader.row_errors import BadRows
from feedline_loader.storage.entry_point_store import EntryPointStore, StoreHandle

_ROWS_PER_TASK = 16


class Scanner:
    def __init__(self, store: EntryPointStore | None, workers: Executor) -> None:
        self._store = store
        self._workers = workers

    @property
    def store_handle(self) -> StoreHandle:
        """For loading entry points, but not for storing them."""
        return self._store.handle if self._store else StoreHandle()

    def entry_points(self, files: Sequence[Any]) -> EntryPoints:
        """Raises BadRows for damaged files. New files are scanned on the engine's threads."""
        store = self._store
        found = scan(files, self.store_handle, may_scan=False)
        if rows := found.rows_with(Outcome.NOT_SCANNED):
            points = list(found.entry_points)
            found = found._replace(entry_points=points)
            handle = store.prepare_to_write() if store else self.store_handle
            scan_and_store = partial(scan, store=handle)
            tasks = [rows[at : at + _ROWS_PER_TASK] for at in range(0, len(rows), _ROWS_PER_TASK)]
            scans = self._workers.map(scan_and_store, ([files[r] for r in task] for task in tasks))
            for task, scanned in zip(tasks, scans, strict=True):
                for at, row in enumerate(task):
                    found.outcomes[row] = scanned.outcomes[at]
                    points[row] = scanned.entry_points[at]
                if store and scanned.write_errno:
                    store.report(scanned.write_errno)
        if errors := found.errors():
            raise BadRows(errors)
        return found.entry_points
