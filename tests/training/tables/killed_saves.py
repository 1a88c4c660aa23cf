"""killed_saves.py FOLDER: saves over copies of FOLDER/old, each in a process that gets SIGKILL
one file operation later than the last, until one finishes."""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from rankline_training.tables import TableConfig, checkpoints, rows
from rankline_training.tables.table import SparseTable


def die_at(fatal):
    count = itertools.count()

    def hook(event, _):
        if event in ("open", "os.rename", "os.remove") and next(count) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def main(root):
    rows.CHUNK = 50
    table = checkpoints.read(SparseTable(TableConfig(), [2], 0), root / "new")
    list(table.chunks())
    for fatal in range(100):
        folder = shutil.copytree(root / "old", root / f"killed-{fatal:02}")
        if not (child := os.fork()):
            die_at(fatal)
            checkpoints.commit(table, folder, checkpoints.write_shards(table, folder))
            os._exit(0)
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(code)
    sys.exit("No save finished.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
