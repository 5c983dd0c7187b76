"""What is stored. No torch, no I/O.

A snapshot is a piece from each rank (pieces.py): an image of raw bytes, and a manifest (manifest.py) with the
state's structure (tree.py) and each tensor's place in the image (boxes.py, byte_runs.py). Small records
(records.py, events.py) lie at the names in paths.py, and history.py says which snapshots count.
"""
