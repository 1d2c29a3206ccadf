"""The fork server imports this last, to make the suite's hundreds of ranks cheap to start."""

import gc
import platform

from composer.core import engine
from composer.utils import collect_env

# Each Trainer starts a process that takes a second to name the CPU, for a value that it then drops.
collect_env.get_cpu_model = platform.machine


def _only_with_algorithms(order):
    return lambda algorithms, event: order(algorithms, event) if algorithms else algorithms


# To put algorithms in order, even none, a Trainer imports all of Composer's, and through them transformers' models.
_passes = [_only_with_algorithms(order) for order in engine._get_default_passes()]
engine._get_default_passes = lambda: list(_passes)

# A garbage collection in a rank would otherwise copy every page that it inherited.
gc.freeze()
