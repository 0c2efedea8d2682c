"""How `boxd doctor` judges its trial of the CPU limit."""

import pytest

from boxd.cli.commands.doctor import judge_cpu_limit
from boxd.client import BoxError


@pytest.mark.parametrize(("limited", "control"), [(0.1, 1.0), (0.17, 0.9), (0.1, 0.3)])
def test_the_limit_holds_when_the_control_gets_clearly_more(limited, control):
    holds, detail = judge_cpu_limit(limited_share=limited, control_share=control)
    assert holds
    assert f"{limited:.0%} of a core with cpus = 0.1, and {control:.0%} with 1" in detail


@pytest.mark.parametrize(("limited", "control"), [(1.0, 1.0), (0.4, 0.9), (0.3, 0.1)])
def test_a_loop_that_gets_far_more_than_its_limit_is_a_problem_however_busy_the_machine_is(limited, control):
    holds, _ = judge_cpu_limit(limited_share=limited, control_share=control)
    assert not holds


@pytest.mark.parametrize(("limited", "control"), [(0.1, 0.1), (0.02, 0.2), (0.2, 0.3)])
def test_a_machine_that_holds_the_control_back_too_is_too_busy_to_tell(limited, control):
    with pytest.raises(BoxError, match="too busy to tell") as error:
        judge_cpu_limit(limited_share=limited, control_share=control)
    assert error.value.code == "inconclusive"
