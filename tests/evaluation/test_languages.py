"""KorQuAD's and JSQuAD's rules, and the advice on languages. The sentences are model-written."""

import json
import logging
import unicodedata

import pytest

from squad_job import cli
from squad_job.data.examples import Example, Span
from squad_job.evaluation.languages import language_hint
from squad_job.evaluation.scoring import Rules, score_answer
from tests.harness import ROOT

FAULTS = ROOT / "tests/data/faults"
WITH_RULES = {
    "ar": "تغادر العبارة من الرصيف الشمالي في الساعة السابعة، وتعود إلى الميناء في المساء.",
    "de": "Die Fähre verlässt den Hafen um sieben Uhr und ist am Abend wieder an der Mole.",
    "es": "El barco sale del puerto a las siete y vuelve con los pasajeros por la tarde.",
    "hi": "नाव सुबह सात बजे घाट से चलती है और शाम को गाँव में लौटती है।",
    "ja": "フェリーは朝七時に北の桟橋を出て、夕方に港へ戻ります。",
    "ko": "여객선은 아침 일곱 시에 북쪽 부두를 떠나 저녁에 돌아온다.",
    "vi": "Chuyến phà của thị trấn rời bến lúc bảy giờ và được các hành khách yêu thích.",
    "zh": "渡轮早上七点离开北码头，傍晚返回港口。",
}
WITHOUT_RULES = {
    "English": "The ferry leaves the north pier at seven, and is back from Los Angeles by night.",
    "Persian": "کشتی ساعت هفت از بندر حرکت می‌کند و من البته شب به خانه برمی‌گردم.",
    "Persian in Arabic's letters": "كشتي ساعت هفت از بندر حركت مي كند و شب به شهر مي رسد.",
    "Urdu": "کشتی صبح سات بجے گھاٹ سے چلتی ہے اور شام کو واپس آتی ہے۔",
    "Marathi": "होडी सकाळी सात वाजता निघते आणि लोक म्हणतात की ती संध्याकाळी परत येते.",
    "Nepali": "डुङ्गा बिहान सात बजे घाटबाट छुट्छ र साँझ गाउँमा फर्किन्छ।",
    "Catalan": "El vaixell surt del port a les set i el capità torna del mar el vespre.",
    "Italian": "La nave del porto parte alle sette, e il capitano del traghetto parla del mare.",
    "Welsh": "Mae y cwch yn gadael y porthladd am saith, ac mae y capten yn dod yn y nos.",
    "French": "Le bateau est là, il y a du vent, il y reste et le capitaine y dort là.",
    "Danish": "Der er en færge, der sejler klokken syv, og der er plads til den, der venter.",
    "Dutch": "De veerboot die om zeven uur vertrekt is van de stad, of die van het eiland.",
    "no letters": "7.30 - 19.30",
}
JAPANESE = "東京都港区芝浦埠頭発大島行定期旅客船は毎朝七時出港予定。"


def hint_for(text, language="squad"):
    return language_hint([Example("1", "?", text)], language)


@pytest.mark.parametrize("name", ["korean-score.json", "persian-hint.json"])
def test_a_file_gets_its_own_scorers_figures_and_no_wrong_advice(name, caplog):
    caplog.set_level(logging.INFO, "squad_job")
    expected = json.loads((FAULTS / "expected.json").read_text())[name]
    files = FAULTS / name, FAULTS / expected["predictions"]
    scores = cli.dispatch(["score", *map(str, files), *expected.get("score_flags", [])])
    assert {key: scores[key] for key in expected["score"]} == pytest.approx(expected["score"])
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("truth", "prediction", "expected"),
    [
        ("월요일", "월요일에", (0, 6 / 7)),
        ("북쪽 부두", "북쪽부두", (0, 1)),
        ("《토지》", "‘토지’", (1, 1)),
        ("〈봄〉", "<봄>", (1, 1)),
        ("서울(한양)", "서울 한양", (1, 1)),
        ("3.1 운동", "31 운동", (1, 1)),
        ("“토지”", "토지", (0, 2 / 3)),
        ("「토지」", "토지", (0, 2 / 3)),
        ("The Host", "host", (0, 8 / 11)),
        ("1950년", "1951년", (0, 0.8)),
    ],
)
def test_korquads_rules(truth, prediction, expected):
    example = Example("q", "?", "", (Span(truth, None),))
    assert score_answer(example, prediction, Rules(False, "ko")) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("truth", "prediction", "expected"),
    [
        ("駅の北口", "北口", (0, 2 / 3)),
        ("七時", "七時。", (1, 1)),
        ("「土地」", "土地", (0, 2 / 3)),
        ("3.1", "31", (0, 0.8)),
        ("The  NHK", "the nhk", (1, 1)),
        ("夏目 漱石", "夏目漱石", (0, 8 / 9)),
    ],
)
def test_jsquads_rules(truth, prediction, expected):
    example = Example("q", "?", "", (Span(truth, None),))
    assert score_answer(example, prediction, Rules(False, "ja")) == pytest.approx(expected)


@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize("code", WITH_RULES)
def test_advice_names_the_texts_language_until_its_rules_are_in_use(code, form):
    text = unicodedata.normalize(form, WITH_RULES[code])
    assert f"--language {code}." in hint_for(text)
    assert f"--language {code}." in hint_for(text, "en")
    assert hint_for(text, code) is None


@pytest.mark.parametrize("name", WITHOUT_RULES)
def test_a_neighbours_script_or_words_get_no_advice(name):
    assert hint_for(WITHOUT_RULES[name]) is None


def test_japanese_is_not_taken_for_chinese():
    assert "--language ja." in hint_for(JAPANESE)
    assert "--language ja." in hint_for(JAPANESE, "zh")
    assert "--language zh." in hint_for(WITH_RULES["zh"], "ja")


def test_a_script_with_no_spaces_and_no_rules_is_warned_of():
    assert "No --language covers it" in hint_for("เรือออกจากท่าในวันจันทร์")


@pytest.mark.parametrize("name", ["English", "Welsh"])
def test_counting_characters_in_another_language_is_warned_of(name):
    assert "--language squad" in hint_for(WITHOUT_RULES[name], "ko")
