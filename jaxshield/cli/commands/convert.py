"""`jaxshield convert`: a model in another format."""

from argparse import Namespace

import jaxshield as js
from jaxshield.cli.constraints import load_constrained
from jaxshield.cli.words import given
from jaxshield.errors import OptionError


def run(args: Namespace) -> None:
    if args.memory and not args.follow:
        raise OptionError("--memory needs --follow. No format records what is remembered.")
    model = load_constrained(args)
    model = model if args.unroll is None else model.unroll(args.unroll)
    model = js.decide(model, **given(args, "memory")).network if args.follow else model
    js.save(model, args.output, allow_underflow=args.allow_underflow)
