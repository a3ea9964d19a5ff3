import inspect

import pytest

from tests.support.virtual import World


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs a coroutine on the virtual clock."""
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    with World() as world:
        world.run(test(**{n: pyfuncitem.funcargs[n] for n in inspect.signature(test).parameters}))
    return True
