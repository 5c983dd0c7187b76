"""Copies tensors into an image for a save (copier.py), and out of one for a restore (sink.py).

copy_plan.py turns tensors into the address tables that the native code runs. For each accelerator,
devices.py picks one of the two backends in backends.py, and trusts the native one only after self_check.py.
pinner.py pins the slots. pack.ptx is the native backend's one kernel.
"""
