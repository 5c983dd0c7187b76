"""The process that owns a node's slots and moves them to slower tiers. No torch.

Its threads share one `Agent`, under one lock. The decisions are in `rules/`.

    Thread                          Module            Work
    main                            lifetime          Refreshes the health, and decides when to exit
    accept, connection              listeners         One for each socket; `daemon` routes the requests
    trainer, trainer exit           trainer_session   Sends a trainer its news; notices its death
    slots                           trainer_session   Makes a trainer's slots while it trains
    coordinator link, link          coordinator_link  Receive from and send to the coordinator
    links                           link_server       On the coordinator, serves every node's link
    rank R to NODE, repair          replication       Copy slots to peers
    parity, rebuild                 parity            Read other nodes' slots into parity, or lost pieces
    TIER write, commit, retention   workers           Three for the local tier and three for the remote
    successor check                 successor_check   Asks the root whether another job has the run
    reader                          readers           One for each connection from outside the job
    serving record                  serving_record    Tells the root where a job with `serve=True` is
    step news                       step_news         Wakes the followers that wait for a step
    event log, inquiry, metrics     event_log, listeners
"""

import logging

log = logging.getLogger(__name__)
