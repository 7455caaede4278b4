"""The commands and their arguments. An option is named as the keyword that it is passed to."""

import argparse
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from jaxshield import __version__
from jaxshield.cli import flags
from jaxshield.cli.flags import WORDS

# Copies of the library's lists, which cannot be imported here. A test keeps them equal.
SHIELD_METHODS = "auto anti-factor anti-network hidden-state clique chain anti-nodes"
LEARNED_MODELS = (
    "prior naive_bayes select_backward select_forward spanning_tree tree_augmented "
    "dependency_network dependency_loopy search remove_loops hidden_naive hidden_tree "
    "hidden_backward hidden_forward hidden_alternating"
)


_CONSTRAINT_FLAG = re.compile(
    r"unrecognized arguments:.* "
    r"(--(?:(?:at-least|at-most|exactly)-one|count-between|all-equal|all-different|constraint-node))"
)


class Parser(argparse.ArgumentParser):
    """A parser whose errors are single lines."""

    def error(self, message: str) -> NoReturn:
        reads_model = self.get_default("command") not in (None, "learn")
        if reads_model and (flag := _CONSTRAINT_FLAG.match(message)):
            message = (
                f"this command takes no {flag[1]}. Add the constraint with `jaxshield convert "
                f"MODEL new.json {flag[1]} ...`, and give it new.json"
            )
        self.exit(2, f"{self.prog}: error: {' '.join(message.split())}. See {self.prog} --help.\n")


class Command(NamedTuple):
    """A command, as the parser and its help need it.

    Attributes:
        declare: adds its arguments to a parser.
        summary: what it does, in one line.
        example: the arguments of the example in its help.
    """

    declare: Callable[[Parser], None]
    summary: str
    example: str


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The arguments by name, with the name of the command in `.command`."""
    parser = Parser(
        prog="jaxshield",
        description="Discrete Bayesian networks, with constraints that leave their causes alone.",
        epilog="For a command's options: jaxshield COMMAND --help",
    )
    parser.add_argument("--version", action="version", version=f"jaxshield {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, (declare, summary, example) in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=f"example:\n  jaxshield {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(command=name)
        declare(command)
    if argv and argv[0] in commands.choices:
        # Only a parser without subcommands lets evidence follow an option.
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    parser.parse_args(argv)  # Answers --help and --version, and refuses an unknown command.
    parser.error(f"name a command: {', '.join(COMMANDS)}")


def _info(parser: Parser) -> None:
    flags.model(parser)
    flags.report_format(parser)


def _query(parser: Parser) -> None:
    add = parser.add_argument
    flags.model(parser)
    flags.evidence(parser)
    add("-n", "--nodes", **WORDS, metavar="NODE", help="the nodes to report (default: all)")
    add(
        "--format",
        choices=["bars", "csv", "json"],
        help="default: by the suffix of FILE, else bars for one case and csv for a table",
    )
    add("--decimals", type=int, metavar="N", help="round (default: 4 beside bars, else never)")
    add("--method", choices=["exact", "cutset", "loopy", "sampling"], help="default: exact")
    add("--samples", type=int, metavar="N", help="samples a case, for sampling")
    add("--seed", type=int, metavar="N", help="for sampling")
    add("--damping", type=float, metavar="X", help="for loopy")
    add("--max-iterations", type=int, metavar="N", help="for loopy")
    flags.over_time(parser)
    flags.table(parser)
    flags.limits(parser)


def _decide(parser: Parser) -> None:
    add = parser.add_argument
    flags.model(parser)
    flags.evidence(parser)
    flags.memory(parser)
    add("--policy", metavar="DECISION", help="write the whole table of this decision alone")
    add("--value-of", **WORDS, metavar="NODE", help="what seeing each of these would be worth")
    add("--before", metavar="DECISION", help="when they would be seen")
    flags.report_or_table(parser)


def _shield(parser: Parser) -> None:
    add = parser.add_argument
    flags.model(parser)
    add("-o", "--output", metavar="FILE", help="the file for the shielded network")
    methods = SHIELD_METHODS.split()
    add("--method", choices=methods, metavar="METHOD", help=f"{', '.join(methods)} (default: auto)")
    add("--tolerance", type=float, metavar="X", help="the largest error to accept (default: 1e-9)")
    add("--seed", type=int, metavar="N", help="for the fitted methods")
    flags.underflow(parser)
    flags.report_format(parser)
    flags.limits(parser)
    flags.constraints(parser)


def _fit(parser: Parser) -> None:
    add = parser.add_argument
    flags.model(parser)
    add("data", metavar="DATA", help="a CSV file; a node without a column is hidden")
    add("-o", "--output", metavar="FILE", required=True, help="the file for the fitted network")
    add("--method", choices=["auto", "counts", "em", "gradient"], help="default: auto")
    add("--pseudocount", type=float, metavar="X", help="added to each count (default: 0)")
    flags.frozen(parser)
    flags.row_options(parser)
    add("--restarts", type=int, metavar="N", help="random starts, for hidden nodes")
    add("--max-iterations", type=int, metavar="N", help="default: 1000")
    add("--seed", type=int, metavar="N", help="for the random starts")
    add("--plot", metavar="FILE", help="draw the history of the fit")
    flags.over_time(parser)
    flags.table(parser)
    flags.report_format(parser)
    flags.limits(parser)
    flags.constraints(parser)


def _update(parser: Parser) -> None:
    add = parser.add_argument
    flags.model(parser)
    add("data", metavar="DATA", help="a table of new cases")
    add("-o", "--output", metavar="FILE", required=True, help="the file for the updated network")
    flags.experience(parser)
    flags.frozen(parser)
    flags.row_options(parser)
    add("--max-iterations", type=int, metavar="N", help="default: 1000")
    add("--plot", metavar="FILE", help="draw the entries that moved most")
    flags.table(parser)
    flags.report_format(parser)
    flags.limits(parser)


def _uncertainty(parser: Parser) -> None:
    add = parser.add_argument
    flags.model(parser)
    flags.evidence(parser)
    add("-n", "--nodes", **WORDS, metavar="NODE", help="the nodes to report (default: all)")
    flags.experience(parser)
    add("--level", type=float, default=0.9, metavar="X", help="of the intervals (default: 0.9)")
    add("--draws", type=int, default=1000, metavar="N", help="of the tables (default: 1000)")
    add("--seed", type=int, metavar="N", help="for the draws")
    flags.report_or_table(parser, "the intervals")


def _impact(parser: Parser) -> None:
    flags.model(parser)
    flags.evidence(parser)
    parser.add_argument("--target", metavar="NODE", required=True, help="the node to explain")
    flags.report_or_table(parser, "the impact of each finding")


def _evaluate(parser: Parser) -> None:
    add = parser.add_argument
    flags.model(parser)
    add("data", metavar="DATA", help="a table of cases, with a column for the target")
    add("--target", metavar="NODE", required=True, help="the node to predict")
    flags.row_options(parser)
    add("--plot", metavar="FILE", help="draw the calibration")
    flags.table(parser)
    flags.report_format(parser)
    flags.limits(parser)


def _learn(parser: Parser) -> None:
    add, models = parser.add_argument, LEARNED_MODELS.split()
    add("data", metavar="DATA", help="a CSV file with a column for each node")
    add("-o", "--output", metavar="FILE", help="the file for the learned network")
    add("--target", metavar="COLUMN", help="the column to predict")
    add(
        "--model",
        nargs="+",
        type=lambda word: word.replace("-", "_"),
        choices=models,
        metavar="KIND",
        help=f"{', '.join(models)} (default: tree_augmented with a target, else spanning_tree). "
        "Several are compared",
    )
    add("--compare", action="store_true", help="cross-validate kinds of model, and learn the best")
    add("--folds", type=int, metavar="N", help="for a comparison (default: 5)")
    add("--pseudocount", type=float, default=1, metavar="X", help="default: 1")
    add("--ignore", **WORDS, metavar="COLUMN", help="columns to leave out, such as an id")
    add("--seed", type=int, default=0, metavar="N", help="for the folds and the searches")
    add("--weights", metavar="COLUMN", help="the column that says what each row counts for")
    add("--bands", **WORDS, metavar="COLUMN=N", help="N bands, or their edges: Age=0,18,65,inf")
    add("--plot", metavar="FILE", help="draw the columns' dependence, or the arcs' strengths")
    add = parser.add_argument_group(
        "the model search (the default, with any of these)"
    ).add_argument
    add("--score", choices=["bic", "bdeu"], help="default: bic")
    for flag in "--required", "--forbidden":
        add(flag, nargs=2, action="append", metavar=("PARENT", "CHILD"), help="one arc; repeat it")
    add("--tier", nargs="+", action="append", metavar="COLUMN", help="repeat it, earliest first")
    add("--max-parents", type=int, metavar="N", help="default: no bound")
    add("--effort", type=int, metavar="N", help="0 is one greedy climb (default: 1)")
    add("--resamples", type=int, metavar="N", help="also report the strengths of the arcs")
    flags.table(parser)
    flags.report_format(parser)


def _convert(parser: Parser) -> None:
    flags.model(parser)
    parser.add_argument("output", metavar="FILE", help="its suffix chooses the format")
    about = "write the first N steps of a dynamic network as an ordinary one"
    parser.add_argument("--unroll", type=int, metavar="N", help=about)
    about = "write an influence diagram as the network that follows its best policy"
    parser.add_argument("--follow", action="store_true", help=about)
    flags.memory(parser)
    flags.underflow(parser)
    flags.constraints(parser)


def _plot(parser: Parser) -> None:
    add = parser.add_argument
    flags.model(parser)
    add(
        "evidence",
        nargs="*",
        default=[],
        metavar="NAME=STATE",
        help="one case, or a CSV file of steps",
    )
    add("-o", "--output", metavar="FILE", required=True, help="a .png, .svg or .pdf file")
    add("-n", "--nodes", **WORDS, metavar="NODE", help="draw around these, or chart only these")
    add("--depth", type=int, metavar="N", help="how many arcs away from them (default: 1)")
    add("--new-layout", action="store_true", help="pass over the positions in the file")
    add("--top", type=int, metavar="N", help="the most bars in a chart (default: 15)")
    add("--change", type=float, metavar="X", help="of an entry, for --sensitivity (default: 0.1)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--no-bars", action="store_true", help="the structure alone, without a query")
    add("--conditioned", action="store_true", help="beliefs without the shield too")
    add("--side-effects", action="store_true", help="chart the side effects of the constraints")
    add("--sensitivity", metavar="NAME=STATE", help="chart the entries that this depends on most")
    add("--information", metavar="NODE", help="chart what is most worth observing for this node")
    flags.memory(parser)
    flags.over_time(parser)
    flags.limits(parser)


COMMANDS = {
    "info": Command(_info, "describe a model", "course.dne"),
    "query": Command(
        _query, "compute beliefs for one case or a table", "asia.bif smoke=yes xray=no --nodes lung"
    ),
    "decide": Command(
        _decide, "find the best policy, or each case's next action", "oil.xdsl Test=yes"
    ),
    "shield": Command(
        _shield,
        "shield constraints, and show the side effects that this removes",
        "course.dne --at-least-one T_A,T_B,T_C=yes -o shielded.dne",
    ),
    "fit": Command(
        _fit, "fit a network's tables to data", "asia.bif cases.csv --pseudocount 1 -o fitted.bif"
    ),
    "update": Command(
        _update,
        "move a network's tables towards new cases",
        "asia.bif cases.csv --experience 50 -o updated.json",
    ),
    "uncertainty": Command(
        _uncertainty, "put intervals on beliefs", "asia.bif smoke=yes --nodes lung --experience 50"
    ),
    "impact": Command(
        _impact,
        "show what each finding does to one node",
        "asia.bif smoke=yes xray=no --target lung",
    ),
    "evaluate": Command(
        _evaluate, "score a network's predictions of one column", "asia.bif cases.csv --target lung"
    ),
    "learn": Command(
        _learn,
        "learn a network's arcs and tables from data",
        "cases.csv --target lung -o learned.bif",
    ),
    "convert": Command(_convert, "write a model in another format", "course.dne course.xdsl"),
    "plot": Command(
        _plot, "draw a network with its beliefs, or a chart", "asia.bif smoke=yes -o asia.png"
    ),
}
