import json

import numpy as np
import pytest

from latentvla_jax import InputError
from latentvla_jax.cli.main import main
from latentvla_jax.study import runs
from latentvla_jax.study.configs import parse_study_entries
from latentvla_jax.study.report import compute_mean_and_margin
from latentvla_jax.study.study import run_study


def test_interval_covers_true_mean_when_seeds_and_scenes_vary():
    rng = np.random.default_rng(0)
    for seed_std, scene_std in ((1.0, 0.1), (0.02, 2.0)):
        trials = (rng.normal(0, seed_std, (3, 1)) + rng.normal(0, scene_std, 50) for _ in range(300))
        is_covered = [abs(row["mean"]) < row["margin"] for row in map(compute_mean_and_margin, trials)]
        assert 0.91 < np.mean(is_covered) < 0.99


def test_step_budget_preserves_stage_proportions():
    [entry] = parse_study_entries(
        ["mine=onevl stage_order=pretrain,stage0,stage2 --config.batch_size=4"],
        {"batch_size": "2", "data.sandbox_scenes": "4"},
    )
    assert (entry.label, entry.config.batch_size) == ("mine", 4)
    runs.resolve_study_config(entry.config, 32)
    assert [entry.config.stages[name].steps for name in entry.config.stage_order] == [3, 26, 3]


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["codi", "codi:smoke"], "Two configs have the label codi"),
        (["../up=codi"], r"Label '\.\./up'"),
        (["codi batch_size"], "KEY=VALUE"),
        (["codi seed=1"], "--seeds"),
        (["codi 'open"], "KEY=VALUE"),
        ([""], "KEY=VALUE"),
        (["cody"], "codi"),
    ],
)
def test_parse_study_entries_rejects_invalid_specs(specs, message):
    with pytest.raises(InputError, match=message):
        parse_study_entries(specs, {})


def test_run_study_validates_all_configs_before_training(tmp_path):
    entries = parse_study_entries(["answer_only:smoke", "codi:navsim"], {})
    with pytest.raises(InputError, match="codi: The navsim preset needs your data"):
        run_study(entries, [0], str(tmp_path))
    assert not list(tmp_path.iterdir())


def test_run_study_builds_table_from_files_of_each_run(tmp_path, monkeypatch):
    def write_run(config, workdir):
        (workdir / "report").mkdir(parents=True)
        action_header = ",meta_action" * (config.method == "sim_cot")
        lines = [
            f"pdms,ade,fde{action_header}",
            *(f"{pdms},{config.seed},3" + ",1" * bool(action_header) for pdms in (0.5, 0.7)),
        ]
        (workdir / "report/samples.csv").write_text("\n".join(lines))
        (workdir / "eval.json").write_text('{"parsed": 0.5}')
        rows = [("a", 1, config.seed), ("a", 2, None), ("b", 3, 0.5)]
        keys = "stage", "step", "grad_norm"
        (workdir / "metrics.jsonl").write_text(
            "".join(json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in rows)
        )

    monkeypatch.setattr(runs, "resolve_study_config", lambda config, steps: None)
    monkeypatch.setattr(runs, "run_training", write_run)
    monkeypatch.setattr(runs, "measure_plan_latencies", lambda export, config: [4, 4])
    record = run_study(parse_study_entries(["codi", "sim_cot"], {}), [1, 3], str(tmp_path))
    assert record["configs"]["codi"]["first_grad_norm"] == {"a": 2, "b": 0.5}
    # Student's t with one degree of freedom is 12.71.
    assert (tmp_path / "table.md").read_text().splitlines()[2:] == [
        "| `codi` | 60.0 ± 127.1 | 2.00 ± 12.71 | 3.00 ± 0.00 |  | 4.0 ± 0.0 | 50.0 |",
        "| `sim_cot` | 60.0 ± 127.1 | 2.00 ± 12.71 | 3.00 ± 0.00 | 100.0 ± 0.0 | 4.0 ± 0.0 | 50.0 |",
    ]
    assert all(
        (tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("trade_off.png", "gradient_norms.png")
    )


@pytest.mark.slow
def test_study_trains_every_baseline_and_skips_finished_runs(tmp_path, capsys):
    configs = [f"{name}:smoke" for name in ("answer_only", "explicit_cot", "coconut", "codi", "sim_cot")]
    command = ["study", "--configs", *configs, "--seeds=0", "--steps=5", f"--workdir={tmp_path}"]
    main(command)
    first_stdout = capsys.readouterr().out
    rows = json.loads(first_stdout)["configs"]
    assert [name for name, row in rows.items() if "meta_action" in row] == ["explicit_cot", "sim_cot"]
    assert {row["steps"] for row in rows.values()} == {5}
    main(command)
    second_output = capsys.readouterr()
    assert second_output.out == first_stdout and second_output.err.count("is finished") == 5
