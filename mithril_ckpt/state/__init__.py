"""Turns a live state into tensors to copy and a manifest. restore/planning/ goes the other way.

capture.py is the entry point. It has walk.py freeze the plain values and list the tensors, and layout.py
give each tensor its place in the image. meshes.py says which ranks hold which parts of a tensor. The other
files each know one kind of value, and serve saves and restores alike, but for host_bytes.py and row_sums.py,
which read tensors between saves.
"""
