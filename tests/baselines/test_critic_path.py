"""An update's way through the library stays short enough to read."""

import sys
from itertools import islice
from pathlib import Path

from trainers import drifting, remembered

import baselines_fit as bf


def test_an_update_runs_through_few_files_and_functions():
    critic = bf.Critic(1, seed=0)
    *earlier, last = map(remembered, islice(drifting(512), 4))
    # No reset follows these flags, so the critic also has to look for one.
    last["terminated"][[100, -1], :4] = True
    for batch in earlier:
        critic.update(**batch)
    called = set()

    def note(frame, event, argument):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(str(Path(bf.__file__).parent)):
            called.add((code.co_filename, code.co_name, code.co_firstlineno))

    sys.setprofile(note)
    try:
        critic.update(**last)
    finally:
        sys.setprofile(None)
    files = {file for file, *_ in called}
    functions = [name for _, name, _ in called if not name.startswith("<")]
    assert {"update", "descend", "added"} < set(functions)
    assert len(files) <= 34
    assert len(functions) <= 130
