"""The examples, run as a reader runs them: as scripts, each in a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parent.parent


def run(script, *args, **variables):
    # The examples must ask for their devices themselves, so the suite's request is not passed on.
    env = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    env["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    env["JAX_PLATFORMS"] = "cpu"
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(ROOT)]))
    env |= variables
    command = [sys.executable, ROOT / "docs" / "examples" / script, *args]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)


def find(pattern, result):
    match = re.search(pattern, result.stdout, re.MULTILINE)
    assert match, f"{pattern!r} is not in:\n{result.stdout}"
    return match.groups()


def assert_matches_loop(result, tolerance):
    assert result.returncode == 0, result.stdout + result.stderr
    assert float(*find(r"^Largest difference from the loop: (\S+)", result)) <= tolerance


def assert_packed(result):
    find(r"^\d+ items in packed rows", result)


def compiles(name, result):
    """How many programs the first call compiled, and how many the warm one did."""
    return tuple(map(int, find(rf"^{re.escape(name)} +\S+ s +(\d+) +\S+ s +(\d+)$", result)))


@pytest.mark.slow
def test_photos_match_the_loop_on_several_devices_with_few_compiles():
    result = run("photos.py")
    assert_matches_loop(result, 1e-4)
    assert_packed(result)
    assert int(*find(r"^Devices: (\d+)", result)) > 1
    first, warm = compiles("rs.map", result)
    assert first == 1
    assert warm == 0
    assert compiles("loop", result)[0] >= 15


@pytest.mark.slow
def test_photos_reads_a_folder_and_skips_what_is_no_image(tmp_path):
    rng = np.random.default_rng(0)
    for name, shape in {"grey.png": (9, 30), "colour.jpg": (41, 23, 3), "clear.png": (17, 18, 4)}.items():
        Image.fromarray(rng.integers(0, 256, shape, np.uint8)).save(tmp_path / name)
    (tmp_path / "notes.txt").write_text("No image.")
    (tmp_path / "cut.png").write_bytes((tmp_path / "clear.png").read_bytes()[:200])

    result = run("photos.py", tmp_path)
    assert_matches_loop(result, 1e-4)
    assert find(r"^(\d+) items have", result) == ("3",)
    assert "Skipping notes.txt" in result.stderr
    assert "Skipping cut.png" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("name", "message"), [("missing", "is not a folder"), (".", "no readable images")])
def test_photos_explains_a_useless_folder(tmp_path, name, message):
    result = run("photos.py", tmp_path / name)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.hub
def test_resnet_matches_the_loop_and_sees_the_cat():
    result = run("resnet.py")
    assert_matches_loop(result, 1e-3)
    assert_packed(result)
    (label,) = find(r"^chelsea\.png .*%  (.+)$", result)
    assert label in ("tabby", "tiger cat", "Egyptian cat")


@pytest.mark.hub
def test_sentences_match_the_loop_and_are_nearest_to_their_paraphrases():
    result = run("sentences.py")
    assert_matches_loop(result, 1e-3)
    assert_packed(result)
    nearest = dict(re.findall(r"^(.+)\n  nearest \(\S+\): (.+)$", result.stdout, re.MULTILINE))
    sentences = list(nearest)
    assert len(sentences) == 12
    for sentence, paraphrase in zip(sentences[::2], sentences[1::2]):
        assert nearest[sentence] == paraphrase
        assert nearest[paraphrase] == sentence


@pytest.mark.slow
def test_training_learns_the_stripes():
    assert int(*find(r"^Accuracy on new images: (\d+)%", run("train_images.py"))) >= 95


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_same_weights():
    assert float(*find(r"^Largest difference in a weight: (\S+)", run("resume.py"))) <= 1e-5


def test_uneven_mean():
    assert find(r"^Mean: (\S+)\. .* would be (\S+)\.$", run("uneven.py")) == ("7.00", "4.38")


@pytest.mark.slow
def test_training_from_a_folder_resumes_as_if_never_stopped(tmp_path):
    first = run("train_folder.py", "--run", tmp_path / "a", "--steps", "13")
    assert "13/13" in first.stderr
    resumed = run("train_folder.py", tmp_path / "a" / "stripes", "--run", tmp_path / "a", "--steps", "25")
    assert find(r"^Resuming at step (\d+)", resumed) == ("13",)
    unbroken = run("train_folder.py", "--run", tmp_path / "b", "--steps", "25")
    losses = [float(*find(r"^Step 25, loss (\S+)", result)) for result in (resumed, unbroken)]
    assert abs(losses[0] - losses[1]) <= 1e-5 and losses[0] < float(*find(r"^Step 13, loss (\S+)", first))


@pytest.mark.slow
def test_two_processes_see_all_items_and_agree():
    result = run("two_processes.py")
    first = find(r"process 0  epoch 3  100 of 160 items  loss (\S+)", result)
    assert first == find(r"process 1  epoch 3  60 of 160 items  loss (\S+)", result)
    assert result.returncode == 0 and float(*first) < 0.5


@pytest.mark.hub
def test_fine_tuning_with_live_batch_statistics_lowers_the_loss():
    first, *_, last = map(float, re.findall(r"^Epoch \d+: loss (\S+),", run("fine_tune.py").stdout, re.MULTILINE))
    assert last < 0.75 * first


@pytest.mark.hub
def test_a_sharded_language_model_starts_as_pretrained_learns_and_resumes(tmp_path):
    def losses():
        """Step 3 is the one that is saved. The model is too large to run unoptimised, and is compiled once."""
        flags = "--run", tmp_path / "run", "--steps", "5", "--save-every", "3"
        result = run("language_model.py", *flags, XLA_FLAGS="", JAX_COMPILATION_CACHE_DIR=str(tmp_path / "cache"))
        assert result.returncode == 0, result.stderr
        find(r"is a ShardedArray", result)
        return list(map(float, re.findall(r"^Step \d+, loss (\S+)", result.stdout, re.MULTILINE)))

    unbroken = losses()
    assert unbroken[0] == pytest.approx(4.1153, abs=1e-3)  # By PyTorch's layers, text by text, on the first batch.
    assert np.mean(unbroken[3:]) < 0.8 * np.mean(unbroken[:3])  # The second epoch, and the first.
    assert losses() == pytest.approx(unbroken[3:], abs=1e-4)
