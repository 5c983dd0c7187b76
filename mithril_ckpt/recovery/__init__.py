"""Replica recovery: detect a fault, fence its replica, and go on from the last committed step.

All that the replicas agree on is one record in a c10d store, the `View` (rules/membership.py), and a recovery
flows one way from it. Whoever sees a fault (neighbours.py, rules/progress.py, rules/ballots.py) writes a
fence into the view. Each rank's `Monitor` hears of that, and its `Incarnation` ends the Checkpointer's waits
for the fenced replica. `ReplicaGroup.commit` returns false, and `Regroup` takes the rank through the stages
of the new generation.
"""
