from boxd.supervisor.crash_loops import CrashLoop, CrashLoops


def waits(lives, now=0):
    """The wait after each of a row of processes, which live this long."""
    loops = CrashLoops()
    found = []
    for seconds in lives:
        loops.note_failure("key", now, now + seconds, healthy_sec=60)
        found.append(loops.find("key").not_before - (now + seconds))
        now += seconds + found[-1]
    return found


def test_the_wait_doubles_up_to_a_bound_and_begins_again_after_a_healthy_spell():
    assert waits([1] * 10 + [59, 60, 1, 1, 1]) == [0, 0, 0, 1, 2, 4, 8, 16, 30, 30, 30, 0, 0, 0, 1]
    assert waits([1] * 2000)[-1] == 30


def test_processes_that_fail_together_count_once():
    loops = CrashLoops()
    for _ in range(50):
        loops.note_failure("key", 0, 5, healthy_sec=60)
    assert loops.find("key") == CrashLoop(failures=1, last_failed_at=5, not_before=5)
