"""How many steps each trainer takes: warm-up steps, timed steps, and one under the profiler."""

WARM_UP_STEPS = 3
TIMED_STEPS = 10
TOTAL_STEPS = WARM_UP_STEPS + TIMED_STEPS + 1
