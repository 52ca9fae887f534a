"""What warm-up learns, and when. These pieces each learn one setting, for any sampler."""

from jmcmc.adaptation.covariance import Covariance
from jmcmc.adaptation.fisher import FisherMetric
from jmcmc.adaptation.metric import Metric
from jmcmc.adaptation.step_size import StepSize
from jmcmc.adaptation.trajectory import TrajectoryLength

__all__ = ["Covariance", "FisherMetric", "Metric", "StepSize", "TrajectoryLength"]
