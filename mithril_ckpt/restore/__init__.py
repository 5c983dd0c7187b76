"""Chooses a step and reads it. Start at restorer.py.

sources.py lists the tiers within reach, and catalog.py asks what they hold and picks a snapshot. pieces.py
reads that snapshot's pieces from the cheapest good copy, and saved_state.py looks tensors up in their
manifests. planning/ works out which bytes go into which live tensor, and transfer.py moves them.
"""
