"""Planning turns a request into cells, each of which will run or is a SKIP. It imports no runtime.

`plan.make_plan` calls the stages in order. Each takes the data that the one before it returned, and none calls back
into an earlier one:

    request.py    Request -> Entry         Which models were asked for, and with which axes.
    models.py     Entry -> PlannedModel    What each model is, which backends run it, and on which data (samples.py).
    cells.py      PlannedModel -> Grid     Every combination of the axes. unused_options.py then refuses any option
                                           that no cell uses.
    skips.py      Grid -> Cell             Whether each cell can run here (refusals.py, memory.py), and what its quality
                                           is compared with (references.py).

The finished cells then get their --budget limits (budgets.py) and their final time estimates (durations.py).

For --tune, search_space.py runs the same stages with wider axes, and data_split.py divides the data.

backend.py holds the questions that planning asks a backend. workers.py finds the worker that runs a cell, whether the
cell was just planned or was read from a run file.
"""
