"""`torchrun --nproc_per_node=4 -m ddp_byz.train --gar krum --attack seesaw`; see --help."""

from collections.abc import Sequence

from ddp_byz.config.flags import parse_arguments
from ddp_byz.distributed import launch
from ddp_byz.errors import exit_on_error
from ddp_byz.runs.loop import check, run


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_error(), launch.one_voice():
        config, out, resume = parse_arguments(argv)
        check(config)
        run(config, out, resume=resume, ranks=launch.join(config.device, config.timeout))
    launch.leave()


if __name__ == "__main__":
    main()
