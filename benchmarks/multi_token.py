"""Peak memory and speed of whole training steps with four prediction heads, beside one, at a 50k vocabulary."""

import tempfile
from pathlib import Path

from benchmarks.common import parser
from benchmarks.race import Rival, race
from benchmarks.train import SHAPES, write_config, write_data
from dalsegno.commands.printing import show
from dalsegno.planning.gpu_count import visible_gpus


def main() -> None:
    arguments, gpu = parser(__doc__).parse_args(), visible_gpus() > 0
    shape = SHAPES["125m"] if gpu else SHAPES["small"]._replace(layers=8)
    with tempfile.TemporaryDirectory() as name:
        write_data(Path(name), shape)
        config, tuning = write_config(Path(name), shape), f"compile={str(gpu).lower()}"
        one, four = (
            Rival(
                f"{n}_heads",
                "train_ours",
                config=config,
                overrides=[f"objective={{name: multi_token, heads: {n}}}", tuning],
            )
            for n in (1, 4)
        )
        race([one, four], 2, Path(name), gpu)
    result = {"peak_memory_gb": {rival.name: rival.peak_gb for rival in (one, four)}}
    show(
        result | {"memory_vs_one_head": four.peak_gb / one.peak_gb, "time_vs_one_head": four.seconds / one.seconds},
        arguments.json,
    )


if __name__ == "__main__":
    main()
