"""`torchrun --nproc_per_node=4 -m ddp_byz.train --gar krum --attack seesaw`; see --help."""

from collections.abc import Sequence

from ddp_byz.config.flags import parse_arguments
from ddp_byz.distributed.failures import one_voice
from ddp_byz.distributed.launch import joined
from ddp_byz.errors import exit_on_error
from ddp_byz.runs.loop import check, run


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_error(), one_voice():
        config, out, resume = parse_arguments(argv)
        check(config)
        with joined(config.device, config.timeout) as ranks:
            run(config, out, resume=resume, ranks=ranks)


if __name__ == "__main__":
    main()
