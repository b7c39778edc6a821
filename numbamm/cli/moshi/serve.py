"""Serve live conversations or transcription to Kyutai's clients, and to a page in a browser."""

import argparse
import os
import sys

from ..._checks import integer_within
from ...moshi.audio import require_extra
from .model import add_model, load_codec, load_model, warm_up

_KEY = "NUMBAMM_SERVER_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any but loopback needs a key (default: %(default)s)")
    add("--port", type=int, default=8998, help="0 takes a free one (default: %(default)s)")
    add("--slots", type=int, default=8, help="conversations at once (default: %(default)s)")
    add("--key", help=f"what clients must give (default: ${_KEY}, which other users can't see)")


def run(arguments: argparse.Namespace) -> None:
    for module in "aiohttp", "msgpack", "sphn":
        require_extra(module)
    from ...moshi.serving import app

    key, host = arguments.key or os.environ.get(_KEY) or None, arguments.host
    if key is None and not app.is_loopback(host):
        raise ValueError(f"to listen on {host!r}, set a key with --key or {_KEY}")
    slots = integer_within("serve", "--slots", arguments.slots, 1, 256)
    port = integer_within("serve", "--port", arguments.port, 0, 65535)
    with app.listen(host, port) as socket:  # a port that is taken shows before the model loads
        lm, config = load_model(arguments)
        mimi = load_codec(arguments, lm)
        warm_up(lm, config, mimi, streams=2)
        address = f"http://{f'[{host}]' if ':' in host else host}:{socket.getsockname()[1]}"
        print(f"Serving {lm.model_type} at {address} with {slots} slots", file=sys.stderr)
        app.serve(app.make_app(lm, mimi, config, slots, key), socket)
