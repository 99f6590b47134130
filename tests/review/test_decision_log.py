import pytest

from uw_d2.errors import UserError
from uw_d2.survey.verification.decision_log import DecisionLog
from uw_d2.survey.verification.decisions import Animal, Decision, FrameVerdict


def append_decision(log, label="raie bouclée"):
    verdict = FrameVerdict("video", 1.2, [Animal(label, [1, 2, 3, 4])], [label])
    log.append(decision := Decision(frame=verdict))
    return decision


def test_write_interrupted_at_any_byte_loses_only_that_decision(tmp_path):
    first = append_decision(log := DecisionLog(tmp_path))
    first_size = log.path.stat().st_size
    second = append_decision(log)
    content = log.path.read_bytes()
    for size in [*range(first_size, len(content), 9), len(content) - 1]:
        log.path.write_bytes(content[:size])
        third = append_decision(DecisionLog(tmp_path))
        expected = [first, second, third] if size == len(content) - 1 else [first, third]
        assert DecisionLog(tmp_path).decisions == expected


@pytest.mark.parametrize("line_end", [b"\r\n\r\n", b"\r"])
def test_undo_is_appended_and_survives_an_editor(tmp_path, line_end):
    log = DecisionLog(tmp_path)
    first, second = append_decision(log), append_decision(log)
    log.append(Decision(undoes=first.id))
    assert len(log.path.read_bytes().splitlines()) == 3
    log.path.write_bytes(b"\xef\xbb\xbf" + log.path.read_bytes().replace(b"\n", line_end))
    assert log.decisions == DecisionLog(tmp_path).decisions == [second]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"time":1.2', '"time":NaN', "finite"),
        ('"footage"', '"video"', "'footage' is missing"),
        ('"format":1', '"format":2', "reads format 1"),
        ("[1,2,3,4]", "[1,2", "Expecting"),
    ],
)
def test_invalid_line_is_named(tmp_path, old, new, cause):
    append_decision(log := DecisionLog(tmp_path))
    line = log.path.read_text()
    log.path.write_text(line + line.replace(old, new) + line)
    with pytest.raises(UserError, match=f"decisions.jsonl, line 2: .*{cause}"):
        DecisionLog(tmp_path)
