"""`score`: the official metrics of a predictions file."""

from pathlib import Path

from squad_job.config.flags import Parser
from squad_job.config.given import make_config
from squad_job.config.groups import READING_SETTINGS


def run(words: list[str]) -> dict[str, float]:
    parser = Parser("squad-job score", "%(prog)s DATA PREDICTIONS [flags]", "Print the official metrics as JSON.")
    parser.add("data", metavar="DATA", help="The questions with their true answers.")
    parser.add("predictions", metavar="PREDICTIONS", type=Path, help="A JSON object from id to answer text.")
    parser.add("--null_odds", metavar="FILE", type=Path, help="Adds the best 'no answer' thresholds.")
    parser.add_settings(only=READING_SETTINGS)
    config = make_config(flags := parser.parse(words))
    from squad_job.data.reading.reader import Labels, ReadOptions, read_file
    from squad_job.evaluation.score_files import score_files

    reading = read_file(flags["data"], ReadOptions.of(config, Labels.SCORING))
    examples = reading.labelled_examples()
    return score_files(examples, flags["predictions"], flags["null_odds"], config.language, reading.markers)
