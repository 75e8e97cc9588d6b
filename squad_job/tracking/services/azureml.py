"""Reports to Azure Machine Learning through MLflow, in the run that Azure has started."""

import os

from squad_job.errors import InputError
from squad_job.runtime.plugins import import_extra
from squad_job.tracking.services.mlflow import MlflowTracker


class AzureTracker(MlflowTracker):
    longest_value, metrics_at_once = 500, 250

    def __init__(self) -> None:
        uri = os.environ.get("MLFLOW_TRACKING_URI", "")
        if not uri:
            raise InputError(
                "--report_to azureml needs MLFLOW_TRACKING_URI, which Azure sets in its jobs. Elsewhere, set it to "
                "what `az ml workspace show --query mlflow_tracking_uri` prints."
            )
        if uri.startswith("azureml:"):
            import_extra("azureml.mlflow", "azureml", "--report_to azureml")
        super().__init__()
        self._given_run = self._given_run or os.environ.get("AZUREML_RUN_ID")


TRACKER = AzureTracker
