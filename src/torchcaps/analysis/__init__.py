"""What a network learned, as plain arrays and as one HTML report."""

from torchcaps.analysis.alignment import Alignment, align, chance_ratios
from torchcaps.analysis.attribution import Evidence, evidence, trace_evidence
from torchcaps.analysis.equivariance import Equivariance, measure_equivariance, untrained
from torchcaps.analysis.mistakes import Mistakes, find_mistakes
from torchcaps.analysis.perturbation import Perturbation, perturb
from torchcaps.analysis.reconstruction import Reconstruction, reconstruct
from torchcaps.analysis.report import make_report
from torchcaps.analysis.robustness import Robustness, measure_robustness
from torchcaps.analysis.routing import Routing, trace_routing

__all__ = [
    "Alignment",
    "Equivariance",
    "Evidence",
    "Mistakes",
    "Perturbation",
    "Reconstruction",
    "Robustness",
    "Routing",
    "align",
    "chance_ratios",
    "evidence",
    "find_mistakes",
    "make_report",
    "measure_equivariance",
    "measure_robustness",
    "perturb",
    "reconstruct",
    "trace_evidence",
    "trace_routing",
    "untrained",
]
