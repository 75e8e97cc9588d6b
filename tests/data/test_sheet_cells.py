"""What a spreadsheet shows. The expected texts are those of the npm package numfmt, for the same value and format."""

import datetime

import pytest

from squad_job.data.reading.reader import Labels, ReadOptions, read_file
from squad_job.errors import InputError
from tests.data.test_formats import xlsx

LANDING = datetime.datetime(1969, 7, 20, 20, 17)


@pytest.fixture
def read(tmp_path):
    def read(cells, context="It was on 20/07/1969."):
        rows = [["question", "context", "answer", "checked"], ["When?", context, "on"]]
        (tmp_path / "q.xlsx").write_bytes(xlsx(rows, formats=cells))
        return read_file(tmp_path / "q.xlsx", ReadOptions(labels=Labels.GENERATIVE))

    return read


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (LANDING, "d mmmm yyyy", "20 July 1969"),
        (LANDING, r"[$-409]mmmm\ d\,\ yyyy;@", "July 20, 1969"),
        (LANDING, r"[$-407]dd\.mm\.yy", "20.07.69"),
        (LANDING, 'yyyy"年"m"月"d"日"', "1969年7月20日"),
        (LANDING.time(), "h:mm AM/PM", "8:17 PM"),
        (LANDING.replace(second=50), "d.m.yyyy hh:mm", "20.7.1969 20:17"),
        (datetime.timedelta(hours=36), "[h]:mm", "36:00"),
        (2.5, "0", "3"),
        (1.005, "0.00", "1.01"),
        (0.125, "0%", "13%"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-5, "#,##0_);[Red](#,##0)", "(5)"),
        (3, "[$£-809]#,##0.00", "£3.00"),
        (1.5, "# ?/?", "1 1/2"),
        (12345, "0.00E+00", "1.23E+04"),
        (5, '0 "kg"', "5 kg"),
        (True, "General", "TRUE"),
    ],
)
def test_a_cell_is_read_as_it_is_shown(read, value, code, shown):
    reading = read({"C2": (value, code)})
    assert reading.examples[0].answers[0].text == shown


def test_a_number_with_no_format_keeps_its_digits(read):
    reading = read({"C2": (123456789012345, "General")})
    assert reading.examples[0].answers[0].text == "123456789012345"


@pytest.mark.parametrize("shown", ["20/07/1969", "7/20/1969", "20.07.1969"])
def test_a_date_that_follows_the_region_is_read_as_its_context_writes_it(read, shown):
    assert read({"C2": (LANDING, "mm-dd-yy")}, f"On {shown}.").examples[0].target.text == shown


@pytest.mark.parametrize(
    ("value", "code"),
    [
        (LANDING.replace(year=1970), "mm-dd-yy"),
        (LANDING, r"[$-F800]dddd\,\ mmmm\ dd\,\ yyyy"),
        (LANDING, "[$-407]d. mmmm yyyy"),
        (LANDING, '[$-411]ggge"年"m"月"'),
        (12, "[DBNum1]0"),
        ("=1+1", "General"),
    ],
)
def test_a_cell_whose_text_cannot_be_known_is_named_but_only_if_it_is_used(read, value, code):
    with pytest.raises(InputError, match=r"row 2: the cell C2 .* Type what it shows"):
        read({"C2": (value, code)})
    assert read({"D2": (value, code)}).examples[0].target.text == "on"
