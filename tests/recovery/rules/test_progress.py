from mithril_ckpt.recovery.rules.progress import FIRST_STEP_FACTOR, Activity, Judge, Pulse

WORKING, WAITING, SAVING = Activity.WORKING, Activity.WAITING, Activity.SAVING


def judged(seconds, ranks):
    """Feed a judge, whose limit is 10 s, one pulse a second from each rank's function of the time."""
    judge = Judge(10)
    for now in range(seconds + 1):
        judge.observe({rank: pulse(now) for rank, pulse in ranks.items()}, 1)
    return judge


def still(activity, collectives=0, warm=True):
    return lambda now: Pulse(now, 0, activity, collectives, warm)


def busy(now):
    return Pulse(now, now // 5, WORKING, 0, True)


def blamed(judge):
    fault = judge.culprit()
    return fault and (fault.name, fault.rank)


def test_the_rank_that_holds_others_up_is_blamed_and_not_those_who_wait():
    ranks = {("a", 0): still(WAITING), ("b", 0): still(WORKING), ("c", 0): still(WAITING)}
    assert blamed(judged(9, ranks)) is None
    assert blamed(judged(10, ranks)) == ("b", 0)


def test_a_step_that_is_slow_everywhere_is_no_fault_and_does_not_count_against_the_last_to_finish():
    ranks = {("a", 0): lambda now: still(WAITING if now > 500 else WORKING)(now), ("b", 0): still(WORKING)}
    assert blamed(judged(505, ranks)) is None


def test_a_slow_replica_that_makes_progress_is_no_fault():
    judge = judged(500, {("a", 0): still(WAITING), ("b", 0): busy, ("b", 1): still(WORKING)})
    assert blamed(judge) is None and not judge.deadlocked()


def test_a_first_step_gets_longer():
    ranks = {("a", 0): still(WAITING), ("b", 0): still(WORKING, warm=False)}
    assert blamed(judged(10 * FIRST_STEP_FACTOR - 1, ranks)) is None
    assert blamed(judged(10 * FIRST_STEP_FACTOR, ranks)) == ("b", 0)


def test_within_a_replica_the_rank_that_missed_a_collective_is_blamed():
    ranks = {("a", 0): still(WAITING), ("b", 0): still(WORKING, 8), ("b", 1): still(WORKING, 7)}
    assert blamed(judged(10, ranks)) == ("b", 1)


def test_a_rank_frozen_in_the_all_reduce_is_told_apart_by_its_silence():
    judge = judged(10, {("a", 0): still(WAITING), ("b", 0): lambda now: Pulse(0, 0, WAITING, 0, True)})
    assert blamed(judge) == ("b", 0) and not judge.deadlocked()


def test_when_all_wait_nobody_is_blamed():
    judge = judged(10, {("a", 0): still(WAITING), ("b", 0): still(WAITING)})
    assert blamed(judge) is None and judge.deadlocked()


def test_a_slow_save_is_left_to_the_checkpointer():
    judge = judged(500, {("a", 0): still(WAITING), ("b", 0): still(SAVING)})
    assert blamed(judge) is None and not judge.deadlocked()


def test_nor_is_a_rank_blamed_that_waits_for_a_saving_one_of_its_replica():
    ranks = {("a", 0): still(WAITING), ("b", 0): still(SAVING), ("b", 1): still(WORKING)}
    assert blamed(judged(500, ranks)) is None
