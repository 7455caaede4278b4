"""Every public name. Users reach them as `import jaxshield as js`."""

from jaxshield import learn
from jaxshield.engine.options import Options
from jaxshield.errors import (
    EvidenceError,
    FormatError,
    ImpossibleEvidence,
    JaxShieldError,
    ModelError,
    OptionError,
    ShieldError,
    TooLarge,
)
from jaxshield.evidence.cases import Cases
from jaxshield.evidence.encoding import encode
from jaxshield.evidence.likelihood import Likelihood, one_of
from jaxshield.evidence.sequences import Sequences
from jaxshield.formats.files import load, load_evidence, save
from jaxshield.inference.conflicts import Conflict
from jaxshield.inference.cutset import CutsetMarginals
from jaxshield.inference.decisions.queries import DecisionEffects, decide, value_of_information
from jaxshield.inference.decisions.strategy import Strategy
from jaxshield.inference.decisions.tables import OptionValues, Policy
from jaxshield.inference.explanation import Explanation, most_probable
from jaxshield.inference.impact import Impact, impact
from jaxshield.inference.information import ByRow, mutual_information
from jaxshield.inference.intervention import do
from jaxshield.inference.joint import Joint, joint
from jaxshield.inference.loopy import LoopyMarginals
from jaxshield.inference.marginals import marginals
from jaxshield.inference.mass import log_evidence, log_partition
from jaxshield.inference.planning import Plan, plan
from jaxshield.inference.results.beliefs import Marginals
from jaxshield.inference.sampling.exact import sample
from jaxshield.inference.sampling.weighting import SampledMarginals
from jaxshield.inference.sensitivity import sensitivity
from jaxshield.inference.separation import independent
from jaxshield.inference.sequences.beliefs import forecast
from jaxshield.inference.sequences.results import SequenceExplanation, SequenceMarginals
from jaxshield.inference.sequences.state import FilterState
from jaxshield.inference.side_effects import Gap, SideEffects, side_effects
from jaxshield.inference.swings import Sensitivity
from jaxshield.interop.pgmpy_models import from_pgmpy, to_pgmpy
from jaxshield.interop.pyagrum_models import from_pyagrum, to_pyagrum
from jaxshield.learn.evaluation import Evaluation, evaluate
from jaxshield.learn.fitting.calibrate import Calibration, calibrate
from jaxshield.learn.fitting.fit import fit
from jaxshield.learn.fitting.logits import from_logits, to_logits
from jaxshield.learn.fitting.result import Fit
from jaxshield.learn.fitting.update import Update, update
from jaxshield.learn.uncertainty import Uncertainty, uncertainty
from jaxshield.model.bands import Bands
from jaxshield.model.constraints import (
    Constraint,
    all_different,
    all_equal,
    at_least_one,
    at_most_one,
    count_between,
    exactly_one,
)
from jaxshield.model.details import Details
from jaxshield.model.diagram import Decision, InfluenceDiagram, Utility
from jaxshield.model.dynamic import DynamicNetwork, previous
from jaxshield.model.formulas import formula
from jaxshield.model.gates import k_of_n
from jaxshield.model.markov import MarkovNetwork
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.model.noisy import noisy_max, noisy_or
from jaxshield.optional import MissingPackage
from jaxshield.pictures import plot
from jaxshield.shielding.export.account import GroupAccount, Shielded
from jaxshield.shielding.export.batch import ShieldedBatch
from jaxshield.shielding.export.conditioning import as_constraint, condition
from jaxshield.shielding.methods import shield, shield_many

__all__ = [
    "Bands",
    "ByRow",
    "Calibration",
    "Cases",
    "Conflict",
    "Constraint",
    "CutsetMarginals",
    "Decision",
    "DecisionEffects",
    "Details",
    "DynamicNetwork",
    "Evaluation",
    "EvidenceError",
    "Explanation",
    "FilterState",
    "Fit",
    "FormatError",
    "Gap",
    "GroupAccount",
    "Impact",
    "ImpossibleEvidence",
    "InfluenceDiagram",
    "JaxShieldError",
    "Joint",
    "Likelihood",
    "LoopyMarginals",
    "Marginals",
    "MarkovNetwork",
    "MissingPackage",
    "ModelError",
    "Network",
    "Node",
    "OptionError",
    "OptionValues",
    "Options",
    "Plan",
    "Policy",
    "SampledMarginals",
    "Sensitivity",
    "SequenceExplanation",
    "SequenceMarginals",
    "Sequences",
    "ShieldError",
    "Shielded",
    "ShieldedBatch",
    "SideEffects",
    "Strategy",
    "TooLarge",
    "Uncertainty",
    "Update",
    "Utility",
    "all_different",
    "all_equal",
    "as_constraint",
    "at_least_one",
    "at_most_one",
    "calibrate",
    "condition",
    "count_between",
    "decide",
    "do",
    "encode",
    "evaluate",
    "exactly_one",
    "fit",
    "forecast",
    "formula",
    "from_logits",
    "from_pgmpy",
    "from_pyagrum",
    "impact",
    "independent",
    "joint",
    "k_of_n",
    "learn",
    "load",
    "load_evidence",
    "log_evidence",
    "log_partition",
    "marginals",
    "most_probable",
    "mutual_information",
    "noisy_max",
    "noisy_or",
    "one_of",
    "plan",
    "plot",
    "previous",
    "sample",
    "save",
    "sensitivity",
    "shield",
    "shield_many",
    "side_effects",
    "to_logits",
    "to_pgmpy",
    "to_pyagrum",
    "uncertainty",
    "update",
    "value_of_information",
]


def __getattr__(name: str) -> type:
    # The classifier derives from scikit-learn's classes, so it is loaded only when it is asked for.
    if name != "NetworkClassifier":
        raise AttributeError(f"module 'jaxshield' has no attribute {name!r}")
    from jaxshield.optional import need

    need("sklearn", name, "scikit-learn")
    from jaxshield.interop.classifier import NetworkClassifier

    return NetworkClassifier
