"""A warm worker: it reads one job a line, and answers each with the state of its run."""

import gc
import json
import logging
import os
import sys
import threading
from queue import SimpleQueue

from tilt_hf.study.executors.perform import perform
from tilt_hf.study.folder import StudyFolder
from tilt_hf.study.plan import Job


def main() -> None:
    folder, answers = StudyFolder(sys.argv[1]), os.fdopen(os.dup(1), "w")
    lines: SimpleQueue[str] = SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            lines.put(line)
        os._exit(0)  # the driver has ended or died, and a run is safe to cut off anywhere

    threading.Thread(target=listen, daemon=True).start()
    logging.basicConfig(format="Note: %(message)s")
    while True:
        job = Job(*json.loads(lines.get()))
        folder.beside(job.run, "log").parent.mkdir(parents=True, exist_ok=True)
        with folder.beside(job.run, "log").open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        state = perform(folder, job)
        sys.stdout.flush()
        print(state, file=answers, flush=True)
        gc.collect()  # a trainer's cycles hold its model
        if not gc.get_freeze_count():
            gc.freeze()  # what is left is the libraries, which later collections need not walk


if __name__ == "__main__":
    main()
