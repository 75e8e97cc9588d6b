"""`python -m tests.elastic.rank FAULTS WORDS`: the job, after the faults in that pickle."""

import pickle
import sys
from pathlib import Path

from squad_job import cli
from squad_job.runtime import libraries

if __name__ == "__main__":
    libraries.quiet_libraries()
    libraries.import_transformers_quickly()
    for fault in pickle.loads(Path(sys.argv.pop(1)).read_bytes()):
        fault()
    cli.main()
