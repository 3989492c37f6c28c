import base64
import io
import json
import types

import numpy as np
import pytest
from PIL import Image

from latentvla_jax.evaluation import text_metrics
from latentvla_jax.evaluation.scores import ScoredResults
from latentvla_jax.evaluation.text_metrics import parse_meta_action
from latentvla_jax.methods.export import ASSETS
from latentvla_jax.sandbox.codebook import FrameCodebook
from latentvla_jax.tokenization.frames import format_frames
from tests.fixtures.result_rows import API_KEY, make_result_row, make_scene_row

LABELS = ["a car . So the ego should stop and keep lane.", "The ego should should accelerate and turn left."] * 2
EXPLANATIONS = [
    "a light . The ego should stop and keep lane.",
    "The ego should accelerate and turn right.",
    LABELS[2],
    "",
]


@pytest.fixture
def evaluate_explanations(evaluate, write_json, tmp_path):
    """Returns a function that evaluates four labeled scenes (the last without explanation) and an unlabeled one."""
    for scene in range(5):
        (directory := tmp_path / f"log{scene}" / "front").mkdir(parents=True)
        Image.new("RGB", (32, 16), (scene, 0, 0)).save(directory / "0.png")
    scenes = write_json(
        "test.json", [make_scene_row(index, think_steps=text) for index, text in enumerate([*LABELS, ""])]
    )
    results = write_json(
        "r.json",
        [make_result_row(index, decoder_explain=text) for index, text in enumerate([*EXPLANATIONS, "Anything."])],
    )
    return lambda **flags: evaluate("impromptu", results, test_set_path=scenes, **flags)


def test_parse_meta_action_reads_all_navsim_labels(data):
    lines = (data / "navsim" / "rows_without_frames_latent.jsonl").read_text().splitlines()
    speeds = ("accelerate", "decelerate", "maintain speed", "stop")
    turns = ("keep lane", "turn left", "turn right", "change to the left lane", "change to the right lane")
    actions = {parse_meta_action(json.loads(line)["think_steps"]) for line in lines}
    assert len(actions) > 5
    assert actions <= {f"{speed} and {turn}" for speed in speeds for turn in turns}


def test_meta_action_counts_missing_explanation_as_wrong(evaluate_explanations):
    summary = evaluate_explanations()
    assert (summary["meta_action"], summary["partial"]) == (0.5, {"meta_action": 4})


def test_similarity_matches_cross_encoder(evaluate_explanations, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *sorted(set(" ".join(LABELS + EXPLANATIONS).lower().split())),
    ]
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=len(words), num_labels=1, initializer_range=1.0, **sizes)
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(config).eval().requires_grad_(False)
    for name, network in {"ranker": model, "headless": model.bert}.items():
        network.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    pairs = zip(LABELS[:3], EXPLANATIONS[:3], strict=True)
    logits = torch.cat([model(**tokenizer(*pair, return_tensors="pt")).logits[0] for pair in pairs])

    summary = evaluate_explanations(similarity_model=tmp_path / "ranker")
    assert summary["similarity"] == pytest.approx(logits.sigmoid().sum().item() / 4, abs=1e-5)
    scaled = (logits - logits.min()) / (logits.max() - logits.min())
    assert summary["similarity_minmax"] == pytest.approx(scaled.sum().item() / 4, abs=1e-4)
    with pytest.raises(SystemExit, match="not a cross-encoder"):
        evaluate_explanations(similarity_model=tmp_path / "headless")


def test_judge_sends_frame_and_texts_and_hides_key(evaluate_explanations, evaluate, start_server, tmp_path):
    def respond(number, body):
        if number == 1:
            return 429, API_KEY
        image, texts = body["messages"][1]["content"]
        scene = Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].split(",")[1]))).getpixel((0, 0))[0]
        assert json.loads(texts["text"]) == {"reference": LABELS[scene], "candidate": EXPLANATIONS[scene]}
        return 200, ["90", "**Score: 30/100**", f"1 of 2 things, {API_KEY}"][scene]

    url, requests = start_server(respond)
    outputs = {"report": tmp_path, "per_sample": tmp_path / "scenes.csv"}
    summary = evaluate_explanations(judge_url=url, judge_model="m", judge_key_env="JUDGE_KEY", **outputs)
    assert (summary["judge"], summary["partial"]["judge"]) == (pytest.approx((0.9 + 0.3 + 0) / 3), 3)
    assert [(path, key, body["model"]) for path, key, body in requests] == [
        ("/v1/chat/completions", f"Bearer {API_KEY}", "m")
    ] * 4
    written = [(tmp_path / name).read_text() for name in ("index.html", "scenes.csv")]
    assert API_KEY not in "".join([json.dumps(summary), evaluate.log, *written])


def test_judge_keeps_scores_after_server_errors(evaluate_explanations, start_server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    url, requests = start_server(lambda number, body: (200, "80") if number == 1 else (500, "oops"))
    summary = evaluate_explanations(judge_url=url, judge_model="m")
    assert (summary["judge"], summary["partial"]["judge"]) == (0.4, 2)
    assert {key for _, key, _ in requests} == {None}


@pytest.mark.parametrize("status", [302, 307, 401])
def test_judge_ignores_redirects_and_http_proxy(evaluate_explanations, start_server, monkeypatch, status):
    other_url, other_requests = start_server(lambda number, body: (200, "100"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", other_url)
    url, requests = start_server(lambda number, body: (status, f"{other_url}/{API_KEY}"))
    with pytest.raises(SystemExit, match=f"HTTP status {status}") as raised:
        evaluate_explanations(judge_url=url, judge_model="m", judge_key_env="JUDGE_KEY")
    assert (len(requests), other_requests) == (1, [])
    assert API_KEY not in str(raised.value)


def test_judge_errors_omit_key_passed_in_wrong_flag(evaluate_explanations, start_server):
    url, requests = start_server(lambda number, body: (200, "100"))
    for flags in ({"judge_url": f"{url}?key={API_KEY}"}, {"judge_url": url, "judge_key_env": API_KEY}):
        with pytest.raises(SystemExit, match="--judge_key_env") as raised:
            evaluate_explanations(judge_model="m", **flags)
        assert API_KEY not in str(raised.value)
    assert not requests


def test_future_frames_are_scored_on_codes_and_pixels(evaluate, write_json, tiny_export, tmp_path):
    codebook = FrameCodebook(np.load(tiny_export / ASSETS)["frame_codebook"])
    ground_truth, predicted = np.array([[1, 2], [3, 4]]), np.array([[1, 2], [3, 9]])
    Image.fromarray(real := 255 - codebook.decode(ground_truth)).save(tmp_path / "next.png")
    futures = [format_frames([predicted]), format_frames([ground_truth])[:-3], format_frames([ground_truth[:1]])]
    results = write_json(
        "r.json", [make_result_row(index, visual_decoder_explain=text) for index, text in enumerate(futures)]
    )

    def score_futures(flags, **labels):
        scenes = write_json("test.json", [make_scene_row(index, **labels) for index in range(3)])
        return evaluate("impromptu", results, test_set_path=scenes, image_base_path=tmp_path, **flags)

    def compute_psnr(image):
        return 20 * np.log10(255 / np.sqrt(np.mean(np.square(codebook.decode(predicted) / 1.0 - image))))

    tokens = {"future_image_tokens": format_frames([ground_truth])}
    assert score_futures({}, **tokens)["token_accuracy"] == 0.25
    tokenizer_flags = {"frame_tokenizer": tiny_export}
    assert score_futures(tokenizer_flags, **tokens)["psnr_decoded"] == pytest.approx(
        compute_psnr(codebook.decode(ground_truth)) / 3
    )
    assert score_futures(tokenizer_flags, **tokens, future_images=["next.png"])["psnr"] == pytest.approx(
        compute_psnr(real) / 3
    )


def test_emu_psnr_matches_official_decoded_image(evaluate, write_json, data):
    golden = data / "golden" / "ibq"
    codes = np.load(golden / "expected.npz")["codes"]
    results = write_json("r.json", [make_result_row(0, visual_decoder_explain=format_frames([codes]))])
    scenes = write_json("test.json", [make_scene_row(0, future_images=[str(golden / "input.png")])])
    summary = evaluate("impromptu", results, test_set_path=scenes, frame_tokenizer=golden / "Emu3.5-VisionTokenizer")
    real, decoded = (np.asarray(Image.open(golden / name), float) for name in ("input.png", "decoded.png"))
    assert summary["psnr"] == pytest.approx(-10 * np.log10(np.mean(((real - decoded) / 255) ** 2)), abs=0.01)
    assert summary["token_accuracy"] == 1


@pytest.mark.parametrize("later_response", [(401, "expired"), (200, "no idea")])
def test_judge_failure_on_second_file_keeps_first_scores(
    evaluate_explanations, start_server, write_json, evaluate, later_response
):
    url, _ = start_server(lambda number, body: (200, "80") if number <= 3 else later_response)
    other = write_json("other.json", [make_result_row(index, decoder_explain="Other.") for index in range(3)])
    files = other.with_name("r.json"), other
    summary = evaluate("impromptu", *files, test_set_path=other.with_name("test.json"), judge_url=url, judge_model="m")
    assert summary["judge"] == pytest.approx(3 * 0.8 / 4)
    assert "judge" not in summary["compared"][0]


def test_invalid_scorer_is_rejected_before_scoring(evaluate_explanations, start_server, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "latentvla_jax.evaluation.evaluators.planning.score_trajectories", lambda *_: pytest.fail("scoring began")
    )
    with pytest.raises(SystemExit, match="mistyped"):
        evaluate_explanations(similarity_model=tmp_path / "mistyped")
    with pytest.raises(SystemExit, match="HTTP status 401"):
        evaluate_explanations(judge_url=start_server(lambda number, body: (401, "no"))[0], judge_model="m")


def test_judge_retries_without_temperature_after_status_400(evaluate_explanations, start_server):
    url, requests = start_server(
        lambda _, body: (400, "no") if "temperature" in body else (200, "<think>3 cars</think> 80")
    )
    assert (
        evaluate_explanations(judge_url=url, judge_model="m")["judge"] == pytest.approx(0.6) and len(requests) == 1 + 3
    )


def test_judge_obeys_retry_after_up_to_limit(evaluate_explanations, start_server, monkeypatch):
    delays = []
    monkeypatch.setattr("urllib3.util.retry.time", types.SimpleNamespace(sleep=delays.append))
    url, _ = start_server(lambda number, _: (429, ["7", "999"][number - 1]) if number < 3 else (200, "80"))
    assert evaluate_explanations(judge_url=url, judge_model="m")["judge"] == pytest.approx(0.6) and delays == [7, 60]


def test_judge_does_not_retry_invalid_completion(evaluate_explanations, start_server, monkeypatch):
    url, requests = start_server(lambda number, body: (200, "80"))
    monkeypatch.setattr(text_metrics, "_MAX_RESPONSE_BYTES", 5)
    with pytest.raises(SystemExit, match="did not return a chat completion"):
        evaluate_explanations(judge_url=url, judge_model="m")
    assert len(requests) == 1


def test_judge_caches_scores_after_interruption(evaluate_explanations, start_server, monkeypatch, tmp_path):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    url, requests = start_server(lambda number, body: (200, "80"))
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(ScoredResults, "summarize", raise_interrupt)
        evaluate_explanations(judge_url=url, judge_model="m")
    assert evaluate_explanations(judge_url=url, judge_model="m")["judge"] == pytest.approx(0.6)
    assert len(requests) == 3 + 1 and not list((tmp_path / "home").rglob("*.json"))  # The connection check is repeated.


def test_judge_continues_and_caches_after_intermittent_errors(start_server, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(text_metrics, "_THREAD_COUNT", 1)
    url, requests = start_server(lambda number, body: (403, "no") if number <= 100 and number % 2 else (200, "80"))

    def count_scored(texts):
        with text_metrics.Judge(url, "m", None, "Grade.") as client:
            return int((client.score_pairs([text_metrics.TextPair("row", "Go.", text) for text in texts]) == 0.8).sum())

    texts = list(map(str, range(100)))
    assert [count_scored(texts), count_scored(["Another command's."]), count_scored(texts)] == [50, 1, 100]
    assert len(requests) == 100 + 1 + 50


def test_judge_scores_survive_process_termination(start_server, monkeypatch, tmp_path):
    """SIGTERM and SIGKILL end the process without calling `__exit__`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    url, requests = start_server(lambda number, body: (200, "80"))
    pairs = [text_metrics.TextPair("row", "Go.", text) for text in "abcde"]
    text_metrics.Judge(url, "m", None, "Grade.").__enter__().score_pairs(pairs[:3])
    with text_metrics.Judge(url, "m", None, "Grade.") as client:
        assert client.score_pairs(pairs).tolist() == [0.8] * 5
    assert len(requests) == 5 and not list(tmp_path.rglob("*.json"))
