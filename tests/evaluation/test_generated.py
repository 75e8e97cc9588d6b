import math

import pytest
from rouge_score.rouge_scorer import RougeScorer

from squad_job.tasks.generative.results import overlap_scores


def test_chinese_is_scored_by_character():
    # 5 of 6 characters, 4 of 5 pairs, 3 of 4 triples and 2 of 3 quadruples match, and the lengths are equal.
    scores = overlap_scores(["北京是首都啊"], [["北京是首都吗"]])
    bleu = 100 * math.prod([5 / 6, 4 / 5, 3 / 4, 2 / 3]) ** 0.25
    assert scores == pytest.approx({"bleu_4": bleu, "rouge_1": 500 / 6, "rouge_2": 80, "rouge_l": 500 / 6})


def test_english_rouge_is_the_librarys_own_and_the_best_truth_counts():
    prediction, truth = "The U.S. Army's 3rd_corps, in 1,944", "the army of the U.S. in 1944"
    theirs = RougeScorer(["rouge1", "rouge2", "rougeL"]).score(truth, prediction)
    scores = overlap_scores([prediction, "a b c d"], [["nothing alike", truth], ["a b c d"]])
    assert [scores[f"rouge_{n}"] for n in "12l"] == pytest.approx(
        [50 * (score.fmeasure + 1) for score in theirs.values()]
    )


def test_other_scripts_are_not_dropped():
    assert overlap_scores(["नई दिल्ली", "Москва"], [["नई दिल्ली"], ["Киев"]])["rouge_1"] == 50
