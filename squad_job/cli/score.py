"""`score`: prints the official metrics of a predictions file."""

from pathlib import Path

from squad_job.config.flags import Parser
from squad_job.config.given import make_config
from squad_job.config.groups import READING_SETTINGS
from squad_job.errors import InputError


def run(argv: list[str]) -> dict[str, float]:
    parser = Parser("squad-job score", "%(prog)s DATA PREDICTIONS [flags]", "Print the official metrics as JSON.")
    parser.add("data", metavar="DATA", help="The questions with their true answers.")
    predictions = "A JSON object from id to answer text. With --multi_span, to a list of texts or {text, probability}."
    parser.add("predictions", metavar="PREDICTIONS", type=Path, help=predictions)
    parser.add("--null_odds", metavar="FILE", type=Path, help="Adds the best 'no answer' thresholds.")
    parser.add_settings(only=(*READING_SETTINGS, "multi_span", "span_threshold"))
    config = make_config(flags := parser.parse(argv))
    if (flags["null_odds"] if config.multi_span else config.span_threshold) is not None:
        raise InputError("--span_threshold is for --multi_span, and --null_odds for single answers. Drop the other's.")
    from squad_job.data.reading.reader import Labels, ReadOptions, read_file
    from squad_job.evaluation.score_files import score_files
    from squad_job.tasks.multi_span.results import score_span_sets

    labels = Labels.SCORING_EVERY_SPAN if config.multi_span else Labels.SCORING
    reading = read_file(flags["data"], ReadOptions.of(config, labels))
    examples = reading.labelled_examples()
    if config.multi_span:
        return score_span_sets(examples, flags["predictions"], config.span_threshold, config.language, reading.markers)
    return score_files(examples, flags["predictions"], flags["null_odds"], config.language, reading.markers)
