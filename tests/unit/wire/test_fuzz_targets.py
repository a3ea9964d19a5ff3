import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_each_fuzz_target_passes_on_its_seeds(name):
    check, seeds = TARGETS[name]
    assert seeds
    for seed in seeds[:6]:
        check(seed)
