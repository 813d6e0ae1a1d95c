import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from people_helpers import simulate_trials, write_trials

from metacog import RecipeError
from metacog.people import read_trials

pytestmark = pytest.mark.usefixtures("working_directory")

TABLE = simulate_trials()
IS_CORRECT = TABLE.Stimulus == TABLE.Response
CORE = ["subject", "stimulus", "response", "correct", "rating", "reaction_time", "strength"]


def read_table(table, **options):
    return read_trials(write_trials(table), **options)


def assert_reads_as_clean(trials):
    pd.testing.assert_frame_equal(trials[CORE], read_trials(write_trials(TABLE, "clean.csv"))[CORE])


def recode(**codes):
    return TABLE.assign(**{name: TABLE[name].map(dict(enumerate(values, start=1))) for name, values in codes.items()})


def replace_value(column, value, table=TABLE):
    """`table` with `value` in row 7 of its file."""
    return table.assign(**{column: table[column].astype(object).mask(table.index == 5, value)})


@pytest.mark.parametrize("name", ["Иван", "דוד", "Zoë", "李"])
@pytest.mark.parametrize("row_count", [4, 200])
def test_utf_8_is_never_read_as_windows_1252(name, row_count):
    rows = [f"{name if row < 2 else 'ann'},{row % 2},{row % 2},{1 + row % 4}" for row in range(row_count)]
    Path("names.csv").write_text("\n".join(["Subject,Stimulus,Response,Confidence", *rows]), "utf-8")
    assert set(read_trials("names.csv").subject) == {name, "ann"}


@pytest.mark.parametrize("labels", [["DA", "NA"], ["+", "-"], ["null", "cued"]])
def test_a_condition_may_be_named_like_a_missing_code(labels):
    expected = np.resize(labels, len(TABLE)).tolist()
    assert read_table(TABLE.assign(Drug=expected), conditions="Drug").Drug.tolist() == expected


def test_concatenated_files_may_each_have_a_byte_order_mark():
    parts = TABLE[:10], TABLE[10:]
    Path("joined.csv").write_bytes(b"".join(part.to_csv(index=False).encode("utf-8-sig") for part in parts))
    assert_reads_as_clean(read_trials("joined.csv"))


def test_plus_and_minus_are_two_codes():
    assert_reads_as_clean(read_table(recode(Stimulus="+-", Response="+-")))


def test_a_code_that_equals_its_column_name_is_no_header():
    table = recode(Stimulus=["lure", "target"], Response=["lure", "target"]).rename(columns={"Stimulus": "target"})
    assert_reads_as_clean(read_table(table, stimulus="target"))


def test_a_clean_file_gives_the_documented_columns():
    trials = read_table(TABLE)
    assert list(trials) == [*CORE[:4], "confidence", *CORE[4:], "Task"]
    expected = [TABLE.Subj_idx, TABLE.Stimulus - 1, TABLE.Response - 1, IS_CORRECT, TABLE.Confidence, TABLE.Confidence]
    expected += [TABLE.RT_dec, 4 - TABLE.Difficulty, TABLE.Task]
    assert [column.tolist() for _, column in trials.items()] == [column.tolist() for column in expected]
    assert (trials.attrs["levels"], trials.attrs["excluded_count"]) == (4, 0)


@pytest.mark.parametrize(
    ("options", "edit_text", "encoding"),
    [
        ({"sep": ";", "decimal": ","}, str, "utf-8-sig"),
        ({"sep": "\t"}, str, "utf-16"),
        ({"sep": " "}, str, "utf-8"),
        ({"decimal": ",", "lineterminator": "\r\n"}, str.upper, "utf-8"),
        ({"lineterminator": "\r"}, str.lower, "utf-8"),
        ({"lineterminator": "\r"}, lambda text: f"Title\r\r{text}", "utf-8"),
        ({}, lambda text: text.replace(",", ", "), "utf-8"),
        ({"quoting": 1}, lambda text: text.replace(",", ", "), "utf-8"),
        ({}, lambda text: text.replace("\n", "\n\n,,,,,,\n", 9), "utf-8"),
        ({}, lambda text: "Étude: stimulus response confidence rt difficulty by subject\n\n" + text, "cp1252"),
        ({}, lambda text: text.replace("\n10,", f"\n{text.split()[0]}\n10,", 1), "utf-8"),
        ({}, lambda text: re.sub(r"\b(?<!\.)\d+(?=,)", r"\g<0>.0", text), "utf-8"),
    ],
)
def test_saved_forms_read_as_the_clean_file(options, edit_text, encoding):
    Path("saved.csv").write_bytes(edit_text(TABLE.to_csv(index=False, **options)).encode(encoding))
    assert_reads_as_clean(read_trials("saved.csv"))


@pytest.mark.parametrize(
    ("table", "options"),
    [
        *[(recode(Stimulus=codes, Response=codes), {}) for codes in [(0, 1), (0, 90), (-1, 1), (False, True)]],
        (recode(Stimulus=["Left", "Right"], Response=["left ", "RIGHT"]), {}),
        (recode(Response="jf"), {"responses": {"j": 1, "f": 2}}),
        (recode(Response=[2, 1]), {"responses": {2: 1, 1: 2}}),
        (recode(Response="jf").assign(Accuracy=IS_CORRECT), {}),
        (TABLE.drop(columns="Response").assign(correct=IS_CORRECT * 1), {}),
        (TABLE.set_axis(["participant", "Stimuli", "Responses", "rating", "rt", "Difficulty", "x"], axis=1), {}),
        (TABLE.set_axis(list("abcdefg"), axis=1).drop(columns="g"), dict(zip(
            ["subject", "stimulus", "response", "confidence", "reaction_time", "difficulty"], "abcdef", strict=True
        ))),
        (recode(Confidence=[0, 1, 2, 3]), {}),
        (recode(Confidence=["55%", "70%", "85%", "100%"]), {}),
        (recode(Confidence=[4, 3, 2, 1]), {"scale": "descending"}),
        (recode(Confidence=[-2, -1, 0, 1]), {"scale": "ascending"}),
        (recode(Confidence=["guess", "low", "high", "sure"]), {"scale": "guess,low,high,sure"}),
        (TABLE.assign(Confidence=TABLE.Confidence * (2 * TABLE.Response - 3)), {"scale": "signed"}),
        (TABLE.assign(Confidence=4.5 + (TABLE.Confidence - 0.5) * (2 * TABLE.Response - 3)), {"scale": "signed"}),
        (TABLE.assign(Confidence=TABLE.Confidence / 10 + TABLE.index % 2 * 2e-16), {}),
        (TABLE.assign(Task="A comment,\nin two lines"), {}),
        (recode(Difficulty=[3, 2, 1]), {}),
        (TABLE.assign(Difficulty=(4 - TABLE.Difficulty) * (2 * TABLE.Stimulus - 3)), {"strength": "Difficulty"}),
    ],
)  # fmt: skip
def test_other_codings_read_as_the_clean_file(table, options):
    assert_reads_as_clean(read_table(table, **options))


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ("1,NaN,NaN,NaN", {}),
        ("1,,,", {}),
        ("1,-10,-10,-10", {}),
        ("-1,-1,-1,-1", {}),
        ("1,None,2,", {}),
        ("1,2,-1,0.5", {}),
        ("1,2,-99,0.5", {"scale": "ascending"}),
        ("1,0,2,0.5", {"missing": 0}),
        ("1,2,9,0.5", {"missing": ["confidence=9"]}),
    ],
)
def test_missed_trials_are_excluded_and_counted(fields, options, caplog):
    Path("missed.csv").write_text(TABLE.to_csv(index=False) + f"2,{fields},1,A\nabsent,{fields},1,A\n")
    trials = read_trials("missed.csv", **options)
    assert_reads_as_clean(trials)
    assert trials.attrs["excluded_count"] == 2
    assert "2 missed trial(s)" in caplog.text
    assert "1 subject(s) have no complete trial, first 'absent'." in trials.attrs["notes"]


def test_a_missing_code_in_any_named_column_excludes_its_trials():
    trials = read_table(TABLE, missing=["Task=b", "Subj_idx=10"])
    assert len(TABLE) - trials.attrs["excluded_count"] == len(TABLE.query("Task == 'A' and Subj_idx != '10'"))


def test_a_missing_code_in_the_accuracy_excludes_a_trial_with_a_response():
    accuracy = (TABLE.Stimulus == TABLE.Response).astype(int).mask(TABLE.index == 5, -1)
    assert read_table(TABLE.assign(Accuracy=accuracy), missing=["Accuracy=-1"]).attrs["excluded_count"] == 1


def test_a_missing_code_is_not_reflected_with_a_descending_scale():
    with pytest.raises(RecipeError, match="row 7: '99' is far above"):
        read_table(replace_value("Confidence", 99), scale="descending")


def test_a_negative_code_is_no_strength():
    strength = read_table(replace_value("Difficulty", -99)).strength
    np.testing.assert_array_equal(strength, (4 - TABLE.Difficulty).mask(TABLE.index == 5))


@pytest.mark.parametrize(("name", "variant"), [("Ann", " ANN\xa0"), ("Ann", "\ufeffAnn"), ("7", "7.0")])
def test_two_spellings_are_one_subject_and_one_condition(name, variant):
    table = replace_value("Subj_idx", variant, simulate_trials([name, "007"]).assign(Task="Easy"))
    trials = read_table(replace_value("Task", "EASY", table), conditions="Task")
    assert (trials.subject.value_counts().to_dict(), set(trials.Task)) == ({name: 200, "007": 200}, {"Easy"})
    assert any(note.startswith("Column 'Subj_idx', row 7") for note in trials.attrs["notes"])
    assert len(read_table(table, where={"Subj_idx": name})) == 200


def test_a_subject_with_swapped_response_codes_is_named():
    trials = read_table(TABLE.assign(Response=TABLE.Response.mask(TABLE.Subj_idx == "10", 3 - TABLE.Response)))
    assert any(note.endswith("may be swapped: 10.") for note in trials.attrs["notes"])


def test_stray_quotation_marks_do_not_hide_rows():
    text = TABLE.assign(Task=TABLE.Task.mask(TABLE.index.isin([5, 90]), "QUOTE")).to_csv(index=False)
    Path("lab.csv").write_text(text.replace("QUOTE", '"A'))
    with pytest.raises(RecipeError, match=r"'Task', row 7: .* quotation mark"):
        read_trials("lab.csv")


@pytest.mark.parametrize("line_end", ["\n", ",\n", "\r"])
@pytest.mark.parametrize("line", ["1,2,3,0.5,1,A", "1,2,2,3,0.5,1", "Total"])
def test_a_short_row_is_refused_and_an_empty_last_field_is_not(line, line_end):
    table = replace_value("Task", "", replace_value("Task", "x" * 200_000).iloc[::-1].reset_index(drop=True))
    lines = ["A title", *table.to_csv(index=False).splitlines(), " "]
    Path("lab.csv").write_text(line_end.join(lines))
    assert len(read_trials("lab.csv")) == len(TABLE)
    Path("lab.csv").write_text(line_end.join([*lines[:9], line, *lines[9:]]))
    with pytest.raises(RecipeError, match=r"Row 10 has \d field\(s\) instead of [78]"):
        read_trials("lab.csv")


def test_a_trial_without_a_reaction_time_is_kept():
    trials = read_table(replace_value("RT_dec", -1))
    assert (len(trials), trials.index[trials.reaction_time.isna()].tolist()) == (len(TABLE), [5])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (replace_value("Stimulus", 3), "'Stimulus', row 7: '3' is one of 3 stimulus classes .* --where"),
        (replace_value("Response", 0), "'Response', row 7: '0' is one of 3 response classes .* --missing"),
        (replace_value("Stimulus", 0, recode(Stimulus=[-1, 1], Response=[-1, 1])), "'Stimulus', row 7: '0'"),
        (recode(Stimulus=[0, 1]), r"'Response', row \d+: '2' is not a stimulus class .* --responses 1=0 2=1"),
        (recode(Response=[-1, 1]), r"'Response', row \d+: '-1' is not a stimulus class"),
        (recode(Response=[2, 1]), r"'Response', row \d+: .* may be swapped.* --responses"),
        (TABLE.assign(Accuracy=~IS_CORRECT), "'Accuracy', row 2: .* --correct none"),
        (TABLE.assign(Stimulus=1), "'Stimulus', row 2: '1' is the only stimulus class"),
        (recode(Confidence=[4, 3, 2, 1]), r"'Confidence', row \d+: '4' .* --scale descending"),
        (replace_value("Confidence", -1, recode(Confidence=[0, 1, 2, 3])), "row 7: '-1' is negative.* --missing"),
        (replace_value("Confidence", 99), "'Confidence', row 7: '99' is far above .* --missing"),
        (replace_value("Confidence", 9, recode(Confidence=[1, 1, 2, 2])), "row 7: '9' is far above"),
        (replace_value("Confidence", 9, recode(Confidence=[1, 3, 5, 6])), "row 7: '9' is far above"),
        (replace_value("Confidence", 98, recode(Confidence=[1, 2, 3, 99])), "'9[89]' is far above .* 1 to 3"),
        (replace_value("Confidence", "high"), "'Confidence', row 7: 'high' is not a number.* --scale"),
        (TABLE.assign(Confidence=TABLE.Confidence * (2 * TABLE.Response - 3)), "is negative.* --scale signed"),
        (TABLE.assign(Confidence=TABLE.Confidence + 4 * TABLE.Response), "only one response has.* --scale signed"),
        (replace_value("RT_dec", "1,234", TABLE.assign(RT_dec=876)), "'RT_dec', row 7: '1,234' may have a thousands"),
        (replace_value("Subj_idx", ""), "'Subj_idx', row 7: '' is no subject's name"),
        (TABLE.rename(columns={"Subj_idx": "who"}), "no column 'Subj_idx'. Name it with --subject"),
        (TABLE.rename(columns={"Task": "Confidence"}), "columns 4 and 7 are both 'Confidence'"),
        (TABLE[:0], "no complete trial"),
    ],
)
def test_an_ambiguous_file_is_refused(table, message):
    with pytest.raises(RecipeError, match=f"^lab.csv: .*{message}"):
        read_table(table)


@pytest.mark.parametrize("row", [3, 9])
def test_row_numbers_count_titles_and_blank_rows(row):
    lines = ["A title", *TABLE.to_csv(index=False).splitlines()]
    lines[5:5] = [""]
    for line, message in [("1,1,1,oops,0.5,1,A", f"row {row}: 'oops'"), ("1,1,1,1,0,5,1,A", f"(Row|line) {row}")]:
        Path("lab.csv").write_text("\n".join([*lines[: row - 1], line, *lines[row:]]))
        with pytest.raises(RecipeError, match=message):
            read_trials("lab.csv")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conditions": "Tsak"}, "--conditions: there is no column 'Tsak'. Did you mean Task?"),
        ({"conditions": "RT_dec"}, "combinations exceed the limit of 200"),
        ({"where": {"Task": "C"}}, "--where: no selected row has 'C' in 'Task'"),
        ({"responses": {1: "left"}}, "--responses: 'left' is not a stimulus class"),
        ({"responses": {"f": 1}}, "--responses: 'f' is not a response code"),
        ({"confidence": "none"}, "--confidence none: the analysis needs"),
        ({"response": "Stimulus"}, "--response takes the column 'Stimulus'"),
        ({"scale": "reversed"}, "is not in --scale reversed"),
        ({"levels": 1}, "--levels: 1"),
    ],
)
def test_an_invalid_option_is_refused(options, message):
    with pytest.raises(RecipeError, match=re.escape(message)):
        read_table(TABLE, **options)


@pytest.mark.parametrize(
    "limit", ["parsing.MAX_FILE_BYTES", "parsing.MAX_ROW_COUNT", "parsing.MAX_FIELD_COUNT", "reading.MAX_SCORE_COUNT"]
)
def test_size_limits(limit, monkeypatch):
    monkeypatch.setattr(f"metacog.people.{limit}", 2)
    with pytest.raises(RecipeError, match=r"limits? (is|are)"):
        read_table(TABLE)


def test_where_selects_rows_and_conditions_are_text():
    trials = read_table(TABLE.assign(run=TABLE.index % 2), where={"task": "A", "Difficulty": [1, 2]}, conditions="run")
    assert len(trials) == len(TABLE.query("Task == 'A' and Difficulty < 3"))
    assert (trials.attrs["conditions"], set(trials.run_), trials.attrs["excluded_count"]) == (["run_"], {"0", "1"}, 0)


def test_a_scale_keeps_its_ratings_and_a_slider_gets_each_subjects_quartiles():
    trials = read_table(recode(Confidence=[1, 2, 5, 6]))
    assert (trials.attrs["levels"], set(trials.rating)) == (6, {1, 2, 5, 6})
    slider = TABLE.Confidence + np.linspace(0, 0.9, len(TABLE)) + 5 * (TABLE.Subj_idx == "2")
    trials = read_table(TABLE.assign(Confidence=slider))
    assert trials.confidence.tolist() == slider.tolist()
    assert pd.crosstab(trials.subject, trials.rating).to_numpy().tolist() == [[50] * 4] * 3


def test_a_metadpy_file_without_subjects_is_one_subject():
    table = pd.DataFrame({"Stimuli": TABLE.Stimulus - 1, "Accuracy": IS_CORRECT * 1, "Confidence": TABLE.Confidence})
    trials = read_table(table)
    assert (set(trials.subject), trials.response.tolist()) == ({"lab"}, (TABLE.Response - 1).tolist())
