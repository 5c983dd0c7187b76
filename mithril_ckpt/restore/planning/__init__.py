"""Matches saved values to live objects and says which bytes to read, so that a mismatch changes nothing.

plan.py is the entry point. values.py looks at each pair of a live value and a saved one (saved_items.py), and
calls the file for that kind: tensors, containers, modules, optimizers and so on. Each asks targets.py for
memory to read into, notes mismatches on the planner (planner.py), and returns what the value will be.
hyperparameters.py then decides whose settings an optimizer has, and schedules.py fits its schedulers.
"""
