"""The log on standard error, which a supervisor and its engines share."""

import logging


def start_logging() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", datefmt="%F %T")
    logging.getLogger("tgd").setLevel(logging.INFO)
