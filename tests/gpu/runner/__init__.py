"""`make test-gpu`: builds in place, runs the GPU checks and the benchmark, and writes one report.

    __main__.py   The options, and the stages in their order
    session.py    Runs them, each within its limits
    children.py   The processes that it starts: their environment, their output and their end
    progress.py   Carries what plugin.py tells into the report
    report.py     The JSON file
    probe.py      In a child: describes the machine
    plugin.py     In pytest: judges each check, and tells of it

Only the children import torch, so a driver that hangs cannot take the report with it.
"""
