"""The one save path, as a trainer runs it.

The `Writer` takes the slot that the agent has granted and starts a `PendingSnapshot`, which copies the state
and hands the slot back through the `AgentSession`. With `overlap=True` the copy outlasts `save`: hooks make
the optimizers wait for it, and it is handed over at their next step. Every later wait is the `Waiter`'s.
"""
