import pytest

from latentvla_jax.data.rows import JsonDataSource, to_sample
from latentvla_jax.driving.scene import EgoState
from latentvla_jax.tokenization.prompts import PROMPT_FORMATS
from latentvla_jax.utils.errors import InputError

EGO = EgoState((8.25, 0.0), (0.75, 0.0), [(-12, 0, 0.25), (-8, 0, 0), (-4, 0, 0)])
NAVSIM, ROADWORK, IMPROMPTU = (PROMPT_FORMATS[name].format_prompt(EGO) for name in ("navsim", "roadwork", "impromptu"))
SCENE = {"ego": vars(EGO) | {"history": []}, "future": [[1e9, 0, 0]], "tracks": []}


def read_row(prompt, answer, **keys):
    return to_sample(
        {"messages": [{"role": "user", "content": prompt}], "images": "a", "GT": answer} | keys, "row 7", ""
    )


@pytest.mark.parametrize(
    ("prompt", "answer", "message"),
    [
        ("Go.", "[1, 0, 0], [1e9, 0, 0]", r"moves from \[1, 0, 0\] to \[1e\+09, 0, 0\], more than 100 m"),
        ("Go.", [[1, 0], [2, -1e9]], "more than 100 m"),
        ("Go.", "<PLANNING>As [x, y]: [1000000000, 0]</PLANNING>", "more than 100 m"),
        ("Go.", [[1, 0], [float("nan"), 0]], "NaN, which is not a finite number"),
        ("Go.", "[1e999, 0]", "1e999, which is not a finite number"),
        ("Go.", [[1, 0, 45]] * 8, "heading 45. Headings should be in radians"),
        (NAVSIM, "[412, 0, 0]", "more than 50 m"),
        (NAVSIM, "[5, 0, 0], [10, 45, 0], [15, 0, 0]", r"acceleration of 180 m/s\^2, more than 80"),
        (NAVSIM, [[11.5, 48.1, 0]] * 8, "acceleration of 198"),
        (IMPROMPTU, "[[5, 0], [10, 15], [15, 0]]", "acceleration of 120"),
        (IMPROMPTU, "[[412, 0]]", "more than 50 m"),
        (ROADWORK, "[[500, 1e9]]", "image coordinates should be between"),
        (NAVSIM.replace("8.25", "825"), "", r"velocity \[825, 0\] is not within 100 m/s"),
        (NAVSIM.replace("0.75", "750"), "", r"acceleration \[750, 0\]"),
        (NAVSIM.replace("0.25", "25"), "", "history has the heading 25"),
        (NAVSIM.replace("-12.0", "-4000"), "", "history moves from"),
        (NAVSIM.replace("8.25", "1e9"), "", r"'Velocity: \[1e9'"),
        (NAVSIM.replace("-12.0", "nan"), "", "not finite or is too large"),
        (IMPROMPTU.replace("8.25", "825"), "", r"velocity \[825, 0\]"),
        (IMPROMPTU.replace("-12.0", "1000000000.0"), "", "not finite or is too large"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_to_sample_rejects_implausible_row(prompt, answer, message):
    with pytest.raises(InputError, match=f"^row 7: .*{message}"):
        read_row(prompt, answer)


def test_to_sample_rejects_implausible_scene():
    with pytest.raises(InputError, match=r"`scene\.future` moves"):
        read_row("Go.", "", scene=SCENE)


def test_to_sample_rejects_outlier_in_scene():
    with pytest.raises(InputError, match=r"`scene\.future` .* acceleration of 180"):
        read_row("Go.", "", scene=SCENE | {"future": [[5, 0, 0], [10, 45, 0]]})


@pytest.mark.parametrize("positions", [(30, 60, 90), (15, 45, 60), (0, 0, 0), (-2, -4, -6)])
def test_to_sample_accepts_high_speed_dropped_frame_standstill_and_reversing(positions):
    assert read_row(NAVSIM, [[x, 0, 0] for x in positions]).answer


def test_to_sample_accepts_image_coordinates_and_numbers_in_replies():
    assert read_row("Go.", "[3500, 2100], [-20, 900]").answer == "[3500, 2100], [-20, 900]"
    assert read_row("Where?", "[1e9, 0, 0]", task="surds/xy2d").task == "surds/xy2d"


@pytest.mark.parametrize(
    ("path", "count"), [("roadwork/test.json", 400), ("apr1/test.jsonl", 200), ("impromptu/test.jsonl", 200)]
)
def test_official_rows_are_plausible(data, path, count):
    assert sum(bool(sample.answer) for sample in JsonDataSource(str(data / path), "/frames")) == count
